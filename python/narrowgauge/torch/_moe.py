"""`Moe`, and `torch.ops.narrowgauge.moe`."""

from typing import Any

import torch

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument
from narrowgauge._moe_options import Experts, Router
from narrowgauge.torch import _library, _moe_parts, _state, _workspaces
from narrowgauge.torch._handles import Handles
from narrowgauge.torch._module import PackedModule
from narrowgauge.torch._moe_parts import MoeParts, PackedParts


class _PackedMoe:
    def __init__(self, parts: PackedParts, device: torch.device) -> None:
        self.parts = parts
        self.experts = parts.native.experts
        self.hidden_size = parts.native.hidden_size
        self._device = device
        self._workspaces = _workspaces.on(device)

    def run(
        self, x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        _library.check_rows("Moe: x", x, self.hidden_size, self._device)
        routes: tuple[int | None, int, int] = (None, 0, 0)
        if ids is not None or weights is not None:
            ids, weights = _plain_routes(x, ids, weights, self.experts)
            routes = (ids.shape[-1], ids.data_ptr(), weights.data_ptr())
        x = x.contiguous()
        y = torch.empty_like(x)
        dtype, tokens = _library.TYPE_NAMES[x.dtype], x.numel() // self.hidden_size
        native = self.parts.native
        with self._workspaces.current() as context:
            _core.run_moe(native, context, dtype, tokens, x.data_ptr(), y.data_ptr(), *routes)
        return y


_HANDLES: Handles[_PackedMoe] = Handles("Moe")


class Moe(PackedModule[MoeParts, _PackedMoe]):
    """The weighted sum of each token's experts, packed for one device. Threads may share a layer.

    It is built as `narrowgauge.Moe` is. The host never learns the routes.
    """

    _KIND = "Moe"
    _HANDLES = _HANDLES

    def __init__(
        self,
        experts: Experts,
        router: Router | None = None,
        *,
        shared: Experts | None = None,
        shared_gate: Any = None,
        device: Any = "cpu",
        math: str = "exact",
    ) -> None:
        parts = MoeParts(experts, router, shared, shared_gate)
        super().__init__(parts, device, math, torch.get_default_dtype())
        self.num_experts = self._packed.experts
        self.hidden_size = self._packed.hidden_size

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Maps `[..., H]` to the same.

        `ids` and `weights` are `[..., slots]`, in place of the router's. A token may name an expert
        more than once, and a slot whose id is negative or too large is skipped.
        """
        if _library.is_plain_call(x, ids, weights) and self._has_own_handle():
            return self._packed.run(x, ids, weights)
        if ids is not None and torch.compiler.is_compiling():
            # Outside the operation, these casts are fused with whatever made the routes.
            ids, weights = _plain_routes(x, ids, weights, self.num_experts)
        return torch.ops.narrowgauge.moe.default(x, self.handle, ids, weights)

    def experts(self) -> Experts:
        """The routed experts, exactly as they were given, with a `QuantizedWeight` for each."""
        return self._packed.parts.experts()

    def shared(self) -> Experts | None:
        return self._packed.parts.shared()

    def shared_gate(self) -> torch.Tensor | None:
        return self._packed.parts.shared_gate()

    def router(self) -> Router | None:
        return self._packed.parts.router()

    def extra_repr(self) -> str:
        return self._outline(self._packed)

    def _pack(
        self, parts: MoeParts, device: torch.device, allocator: _core.HostedAllocator
    ) -> _PackedMoe:
        native_device = _core.Device.named(str(device))
        packed = PackedParts(parts, native_device, _core.Math[self.math], allocator)
        return _PackedMoe(packed, device)

    def _unpack(self) -> MoeParts:
        return MoeParts(self.experts(), self.router(), self.shared(), self.shared_gate())

    def _write(self, writer: _state.Writer) -> None:
        _moe_parts.write(writer, self._unpack())

    def _read(self, reader: _state.Reader) -> MoeParts:
        return _moe_parts.read(reader)

    def _outline(self, packed: _PackedMoe) -> str:
        return packed.parts.outline


def _plain_routes(
    x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None, experts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """As dense int32 and float32."""
    if ids is None or weights is None:
        raise InvalidArgument("Moe: routes are ids and weights, but only one of them is given")
    if ids.dtype not in (torch.int32, torch.int64):
        raise InvalidArgument(f"Moe: ids must be int32 or int64, but is {ids.dtype}")
    _library.check_float("Moe: weights", weights)
    _library.check_device("Moe: ids", ids, "x", x.device)
    _library.check_device("Moe: weights", weights, "x", x.device)
    if ids.shape != weights.shape or ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise InvalidArgument(
            f"Moe: ids and weights must both have the leading axes of x, {list(x.shape)}, and then "
            f"one for the slots, but have {list(ids.shape)} and {list(weights.shape)}"
        )
    if ids.dtype == torch.int64:
        # So that an id which is out of range stays so.
        ids = ids.clamp(-1, experts).int()
    return ids.contiguous(), weights.float().contiguous()


def _moe(
    x: torch.Tensor,
    handle: torch.Tensor,
    ids: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    return _HANDLES.find(handle).run(x, ids, weights)


def _fake_moe(x: torch.Tensor, *_others: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(x.shape)


_library.define(
    "moe(Tensor x, Tensor handle, Tensor? ids=None, Tensor? weights=None) -> Tensor",
    _moe,
    _fake_moe,
    autocasts=1,
)
