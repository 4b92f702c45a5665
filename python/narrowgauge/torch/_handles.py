"""Small tensors that stand for packed layers in a graph.

A handle is an input of the graph and not a constant in it, so repeated blocks share one graph, and
a graph that another process compiled serves this one's layers.
"""

import secrets
import threading
import weakref
from typing import Generic, TypeVar

import torch

from narrowgauge._errors import InvalidArgument

Layer = TypeVar("Layer")


class _Addresses:
    """Gives out each address once, at 16 bytes apiece.

    torch replays a CUDA graph if its inputs lie where they did. Were a handle to lie where an
    earlier one did, the graph would read that layer's weights, which have been freed.
    """

    _SLAB_HANDLES = 4096

    def __init__(self) -> None:
        self._slabs: dict[torch.device, list[torch.Tensor]] = {}
        self._counts: dict[torch.device, int] = {}
        self._lock = threading.Lock()

    def take(self, device: torch.device) -> torch.Tensor:
        with self._lock:
            slabs, count = self._slabs.setdefault(device, []), self._counts.get(device, 0)
            index = count % self._SLAB_HANDLES
            if index == 0:
                # The compiler would copy an input that is aligned to less than two words.
                slabs.append(torch.empty(self._SLAB_HANDLES, 2, dtype=torch.int64, device=device))
            self._counts[device] = count + 1
            # DLPack gives it a storage of its own, whose end can be watched.
            return torch.from_dlpack(torch.to_dlpack(slabs[-1][index, :1]))


_ADDRESSES = _Addresses()


class Handles(Generic[Layer]):
    """The layers of one kind. Each lives as long as its handle's storage."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._by_address: dict[int, Layer] = {}
        self._by_token: dict[int, Layer] = {}
        self._dropped: list[Layer] = []

    def issue(self, layer: Layer, device: torch.device) -> torch.Tensor:
        self._free_dropped()
        # Random, so that a handle from another process matches nothing here.
        token = secrets.randbits(63)
        handle = _ADDRESSES.take(device).fill_(token)
        self._by_address[handle.data_ptr()] = self._by_token[token] = layer
        weakref.finalize(handle.untyped_storage(), self._forget, handle.data_ptr(), token)
        return handle

    def find(self, handle: torch.Tensor) -> Layer:
        layer = self._by_address.get(handle.data_ptr())
        return self._find_copied(handle) if layer is None else layer

    def _find_copied(self, handle: torch.Tensor) -> Layer:
        if handle.is_cuda and _is_capturing():
            raise InvalidArgument(
                f"a CUDA graph needs the {self._kind}'s own handle, but was given a copy; keep it "
                "as a buffer of a module, or mark it with torch._dynamo.mark_static_address"
            )
        is_token = handle.dtype == torch.int64 and handle.shape == (1,)
        layer = self._by_token.get(handle.item()) if is_token else None
        if layer is None:
            raise InvalidArgument(
                f"the handle must be that of a narrowgauge.torch.{self._kind} which lives in this "
                f"process, but this {handle.dtype} tensor of shape {list(handle.shape)} is not"
            )
        return layer

    def _forget(self, address: int, token: int) -> None:
        del self._by_address[address]
        self._dropped.append(self._by_token.pop(token))
        self._free_dropped()

    def _free_dropped(self) -> None:
        """Python may collect a layer during a capture, which freeing its small tables would end."""
        if not _is_capturing():
            self._dropped.clear()


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
