"""What a module needs whose weights are packed for one device."""

import abc
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import torch

from narrowgauge import _core, _values
from narrowgauge._errors import CheckpointError, DeviceError, InvalidArgument, first_line
from narrowgauge.torch import _state, _workspaces
from narrowgauge.torch._handles import Handles

Parts = TypeVar("Parts")
Packed = TypeVar("Packed")


class PackedModule(torch.nn.Module, Generic[Parts, Packed], abc.ABC):  # type: ignore[misc]
    """To be moved, copied or saved, a layer is unpacked into the `Parts` that it was built from.

    Its memory is in buffers that no `state_dict` holds and no cast reaches.
    """

    _KIND: ClassVar[str]
    _HANDLES: ClassVar[Handles[Any]]

    handle: torch.Tensor
    """What `torch.ops.narrowgauge` take in place of the layer."""

    def __init__(self, parts: Parts, device: Any, math: str, dtype: torch.dtype) -> None:
        super().__init__()
        self._math = _values.choice("math", math, _core.Math).name
        self._dtype = dtype
        self._own_buffers: tuple[str, ...] = ()
        self._install(parts, _usable(device))

    @property
    def math(self) -> str:
        return self._math

    @abc.abstractmethod
    def _pack(self, parts: Parts, device: torch.device, allocator: _core.HostedAllocator) -> Packed:
        """Changes nothing of the module."""

    @abc.abstractmethod
    def _unpack(self) -> Parts: ...

    @abc.abstractmethod
    def _write(self, writer: _state.Writer) -> None: ...

    @abc.abstractmethod
    def _read(self, reader: _state.Reader) -> Parts: ...

    @abc.abstractmethod
    def _outline(self, packed: Packed) -> str:
        """The sizes and options that loading a `state_dict` must not change."""

    def _install(self, parts: Parts, device: torch.device, outline: str | None = None) -> None:
        allocated: list[weakref.ref[torch.Tensor]] = []

        def allocate(size: int) -> torch.Tensor:
            memory = _workspaces.allocate(device, size)
            allocated.append(weakref.ref(memory))
            if memory.is_cuda:
                # Packing writes on the default stream, and queued work may still use this block.
                torch.cuda.current_stream(device).synchronize()
            return memory

        packed = self._pack(parts, device, _core.HostedAllocator(allocate))
        if outline not in (None, found := self._outline(packed)):
            raise CheckpointError(f"the stored layer has {found}, but this one has {outline}")

        kept = [memory for reference in allocated if (memory := reference()) is not None]
        buffers = {f"packed_{index}": memory for index, memory in enumerate(kept)}
        buffers["handle"] = self._HANDLES.issue(packed, device)
        for name in self._own_buffers:
            self._buffers.pop(name, None)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._packed, self._device, self._own_buffers = packed, device, tuple(buffers)
        self._own_handle = buffers["handle"]

    def _has_own_handle(self) -> bool:
        """`torch.func.functional_call` may have lent the module another's handle."""
        return self._buffers["handle"] is self._own_handle

    def _stored(self) -> dict[str, torch.Tensor]:
        writer = _state.Writer(self._KIND)
        self._write(writer)
        return writer.finish()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        target = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        if target.device != self._device:
            self._install(self._unpack(), _usable(target.device))
        self._dtype = target.dtype
        own = {name: self._buffers.pop(name) for name in self._own_buffers}
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update(own)

    def _save_to_state_dict(
        self, destination: dict[str, torch.Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in self._stored().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, torch.Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = {
            key.removeprefix(prefix): tensor
            for key, tensor in state_dict.items()
            if key.startswith(prefix)
        }
        used: list[str] = []
        if _state.HEADER not in stored:
            missing_keys.append(prefix + _state.HEADER)
        else:
            try:
                used = self._load(stored)
            except CheckpointError as error:
                error_msgs.append(f"{prefix.removesuffix('.') or self._KIND}: {error}")
                return
        rest = {prefix + name: stored[name] for name in stored.keys() - set(used)}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, stored: dict[str, torch.Tensor]) -> list[str]:
        """Returns the names that it has used."""
        try:
            reader = _state.Reader(self._KIND, stored)
            self._install(self._read(reader), self._device, self._outline(self._packed))
        except _state.Reader.DAMAGE as error:
            raise CheckpointError(
                f"the stored layer is damaged ({type(error).__name__}: {first_line(error)})"
            ) from None
        return [_state.HEADER, *reader.tensors]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        buffers = self._buffers.items()
        state["_buffers"] = {name: each for name, each in buffers if name not in self._own_buffers}
        state["_packed"] = self._stored()
        del state["_own_handle"]
        # As a tensor, so that `torch.load` can map it to another device.
        state["_device"] = torch.empty(1, device=self._device)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        parts = self._read(_state.Reader(self._KIND, state["_packed"]))
        self._install(parts, _usable(state["_device"].device))


def _usable(device: Any) -> torch.device:
    """With its index, if it is a GPU."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise InvalidArgument(
            f"a packed layer must be on the CPU or a CUDA device, not on {device}"
        )
    if found.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(f"a layer cannot be on {found}, because torch finds no CUDA device")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)
