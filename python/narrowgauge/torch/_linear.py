"""`Linear`, and the operations `linear` and `linear_prequantized`."""

import functools
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from narrowgauge import _arrays, _core
from narrowgauge._activations import QuantizedTensor
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Quantization, Scheme
from narrowgauge._weight import QuantizedWeight, unwrap, wrap
from narrowgauge.torch import _library, _state, _workspaces
from narrowgauge.torch._handles import Handles
from narrowgauge.torch._module import PackedModule
from narrowgauge.torch._packed_weight import PackedWeight


class _Parts(NamedTuple):
    weight: QuantizedWeight
    bias: Any


class _PackedLinear(_core.HostedLinear):
    def __init__(self, native: _core.Linear, scheme: Scheme, device: torch.device) -> None:
        self._workspaces = _workspaces.on(device)
        dense_copy = functools.partial(_dense_copy, native.in_features, device)
        super().__init__(native, self._workspaces, _library.PLAIN_CALLS, dense_copy)
        self.native = native
        self.bias = self.view_bias()
        self.scheme = scheme
        self.in_features = native.in_features
        self.out_features = native.out_features

    def view_bias(self) -> torch.Tensor | None:
        """What the kernels add, even if `bias.data` has been pointed elsewhere."""
        bias = _core.linear_bias(self.native)
        return None if bias is None else torch.from_dlpack(bias.export())

    def run_prequantized(self, parts: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        if (form := self.native.input_form()) is None:
            raise InvalidArgument(f"this layer of the scheme {self.scheme} takes only floats")
        _check_parts(parts)
        codes, scales, *outer = parts
        x = QuantizedTensor(
            Quantization._of(form.format.quantization),
            codes,
            scales,
            outer_scales=outer[0] if outer else None,
            columns=self.in_features,
        )
        y = codes.new_empty((*codes.shape[:-1], self.out_features), dtype=dtype)
        with self._workspaces.current() as context:
            self.native.forward(context, x._native(), _arrays.view(y), [])
        return y


_HANDLES: Handles[_PackedLinear] = Handles("Linear")


class Linear(PackedModule[_Parts, _PackedLinear]):
    """y = x Wᵀ + bias, in the type of `x`, on a weight that is packed for one device.

    It stands in for `torch.nn.Linear` in inference. Threads may share a layer.
    """

    _KIND = "Linear"
    _HANDLES = _HANDLES

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Any = None,
        *,
        device: Any = "cpu",
        math: str = "exact",
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is only what `weight.dtype` says, to models that cast their input to it."""
        super().__init__(_Parts(weight, bias), device, math, dtype or torch.get_default_dtype())
        self.out_features, self.in_features = weight.shape

    def _compiled_call_impl(self, *inputs: Any, **keywords: Any) -> Any:
        """Skips torch's way to `forward` if nothing lies on it. That way costs microseconds.

        `Module.__call__` comes here first, and `Module.compile` replaces this. Under a `__call__`
        of our own, a compiled model would check twice the guards for each layer at each step.
        """
        if not is_dynamo_compiling() and not keywords and len(inputs) == 1 and _is_bare(self):
            y = self._packed.run_if_plain(inputs[0])
            if y is not None:
                return y
        return self._call_impl(*inputs, **keywords)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if _library.is_plain_call(x) and self._has_own_handle():
            return self._packed.run(x)
        return torch.ops.narrowgauge.linear.default(x, self.handle, self.out_features)

    @property
    def scheme(self) -> Scheme:
        return self._packed.scheme

    @property
    def bias(self) -> torch.Tensor | None:
        """The layer's own memory, which is always float32. Change it only in place."""
        return self._packed.bias

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(self, self._dtype, self._device)

    def quantized_weight(self) -> QuantizedWeight:
        """The codes and scales that the layer was built from, exactly, on the host."""
        return wrap(_core.linear_weight(self._packed.native))

    def extra_repr(self) -> str:
        return f"{self._outline(self._packed)}, scheme={self.scheme}"

    def _pack(
        self, parts: _Parts, device: torch.device, allocator: _core.HostedAllocator
    ) -> _PackedLinear:
        native = _core.pack_linear(
            unwrap(parts.weight),
            _core.Device.named(str(device)),
            _arrays.optional_parameter("bias", parts.bias),
            _core.Math[self.math],
            allocator,
        )
        return _PackedLinear(native, parts.weight.scheme, device)

    def _unpack(self) -> _Parts:
        return _Parts(self.quantized_weight(), self._packed.view_bias())

    def _write(self, writer: _state.Writer) -> None:
        writer.add_weight("weight", self.quantized_weight())
        writer.add_tensor("bias", self._packed.view_bias())

    def _read(self, reader: _state.Reader) -> _Parts:
        return _Parts(reader.weight("weight"), reader.tensors.get("bias"))

    def _outline(self, packed: _PackedLinear) -> str:
        return (
            f"in_features={packed.in_features}, out_features={packed.out_features}, "
            f"bias={packed.bias is not None}"
        )


_FORWARD = Linear.forward


def _is_bare(layer: Linear) -> bool:
    """Whether a call without gradients would only run our `forward`, on the layer's own weights."""
    # A module has a `__getattr__`, which makes each of its attributes slow to reach. So this reads
    # its dictionary, also in the last line, which is `_has_own_handle`.
    own = layer.__dict__
    return not (
        own["_forward_pre_hooks"]
        or own["_forward_hooks"]
        or _global_forward_pre_hooks
        or _global_forward_hooks
        or "forward" in own
        or type(layer).forward is not _FORWARD
        or own["_buffers"]["handle"] is not own["_own_handle"]
    )


def _dense_copy(columns: int, device: torch.device, x: torch.Tensor) -> torch.Tensor:
    _library.check_rows("Linear: x", x, columns, device)
    if x.untyped_storage().nbytes() == 0:
        raise InvalidArgument("Linear: x has no memory, as after its storage was freed")
    return x.clone(memory_format=torch.contiguous_format)


def _check_parts(parts: list[torch.Tensor]) -> None:
    if len(parts) not in (2, 3):
        raise InvalidArgument(
            f"a quantized x is codes, scales and perhaps outer scales, but has {len(parts)} tensors"
        )


def _layer_of(handle: torch.Tensor, out_features: int) -> _PackedLinear:
    layer = _HANDLES.find(handle)
    if out_features != layer.out_features:
        raise InvalidArgument(
            f"out_features is {out_features}, but the layer has {layer.out_features}"
        )
    return layer


def _linear(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    return _layer_of(handle, out_features).run(x)


def _fake_linear(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def _prequantized(
    x: list[torch.Tensor], handle: torch.Tensor, out_features: int, dtype: torch.dtype
) -> torch.Tensor:
    return _layer_of(handle, out_features).run_prequantized(x, dtype)


def _fake_prequantized(
    x: list[torch.Tensor], handle: torch.Tensor, out_features: int, dtype: torch.dtype
) -> torch.Tensor:
    _check_parts(x)
    return x[0].new_empty((*x[0].shape[:-1], out_features), dtype=dtype)


_library.define(
    "linear(Tensor x, Tensor handle, int out_features) -> Tensor",
    _linear,
    _fake_linear,
    autocasts=1,
)
_library.define(
    "linear_prequantized(Tensor[] x, Tensor handle, int out_features, ScalarType dtype) -> Tensor",
    _prequantized,
    _fake_prequantized,
)
