"""The context that a call runs on, and where its scratch comes from.

On a GPU, scratch is torch's for the length of one call, like that of any of its own operations. So
it comes from the right pool while a CUDA graph is captured, and nothing stays behind in that pool.
What must last are a context's counters. They are the driver's, which cannot allocate during a
capture, so contexts are made ahead for streams that are first seen in one.
"""

import functools
import threading
from collections.abc import Callable

import torch

# What compiled code allocates with. They skip the dispatcher, and so take half the time.
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda

from narrowgauge import _contexts, _core
from narrowgauge._errors import DeviceError

# As many as torch's pool has streams. Each takes 16 KiB.
_SPARE_CONTEXTS = 32
_DEFAULT_STREAM = 0
_ALIGNMENT = 256


def allocate(device: torch.device, size: int) -> torch.Tensor:
    """So many bytes of torch's, aligned as the library needs. A GPU's always are."""
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    memory = torch.empty(size + _ALIGNMENT - 1, dtype=torch.uint8, device=device)
    return memory.narrow(0, -memory.data_ptr() % _ALIGNMENT, size)


def _empty_on(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class Workspace(_core.Workspace):
    """In a `with`, it gives its context for the length of one call."""

    may_keep_tensors = True
    """Whether a tensor that a call makes may serve later calls."""

    def __init__(self, context: _core.Context, empty: Callable[..., torch.Tensor]) -> None:
        super().__init__(context, torch.Tensor.__dlpack_c_exchange_api__, empty)
        self.empty = empty
        """From a shape, strides and a type to a tensor on the device."""


class _Host(threading.local):
    """A thread keeps its scratch, which is cheaper than faulting it in for each call."""

    def __init__(self) -> None:
        self._by_threads: dict[int, Workspace] = {}

    def find(self, threads: int) -> Workspace:
        if (workspace := self._by_threads.get(threads)) is None:
            context = _contexts.current(_core.Device.named("cpu"), threads)
            workspace = self._by_threads[threads] = Workspace(context, _empty_strided_cpu)
        return workspace


class _Gpu:
    """A workspace for each thread, stream and current device. Graphs point into it, so it stays."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._workspaces: dict[tuple[int, int, int], Workspace] = {}
        self._spares: list[_core.Context] = []
        self._lock = threading.Lock()
        self._restock()

    def find(self, stream: int, current_index: int = 0) -> Workspace:
        key = threading.get_ident(), stream, current_index
        if (workspace := self._workspaces.get(key)) is None:
            workspace = self._workspaces[key] = self._borrowing(stream, current_index)
        return workspace

    def _borrowing(self, stream: int, current_index: int) -> Workspace:
        """With scratch that goes back to torch after each call."""
        # The quick way allocates only on the current device.
        is_current = current_index == self._device.index
        empty = _empty_strided_cuda if is_current else functools.partial(_empty_on, self._device)
        workspace = Workspace(self._take(), empty)
        workspace.borrow(stream, _core.HostedAllocator(lambda n: empty((n,), (1,), torch.uint8)))
        # On any other stream, it might belong to a graph's pool, or be filled only by a replay.
        workspace.may_keep_tensors = stream == _DEFAULT_STREAM
        return workspace

    def _take(self) -> _core.Context:
        with self._lock:
            self._restock()
            return self._spares.pop()

    def _restock(self) -> None:
        with torch.cuda.device(self._device):
            is_capturing = torch.cuda.is_current_stream_capturing()
        if is_capturing and not self._spares:
            raise DeviceError(
                f"the first call on this stream of {self._device} cannot be captured in a CUDA "
                "graph; run it once before the capture"
            )
        while not is_capturing and len(self._spares) <= _SPARE_CONTEXTS:
            context = _core.Context(_core.Device.named(str(self._device)), stream=_DEFAULT_STREAM)
            # Its counters are zeroed on the default stream, which others do not wait for.
            context.synchronize()
            self._spares.append(context)


def _on_gpu(device: torch.device) -> _core.Workspaces:
    current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    settings: list[Callable[[], int]] = [current_stream]
    if torch.cuda.device_count() > 1:
        settings.append(torch._C._cuda_getDevice)
    return _core.Workspaces(_Gpu(device).find, settings)


_devices = {torch.device("cpu"): _core.Workspaces(_Host().find, [torch.get_num_threads])}


def on(device: torch.device) -> _core.Workspaces:
    return _devices.get(device) or _devices.setdefault(device, _on_gpu(device))
