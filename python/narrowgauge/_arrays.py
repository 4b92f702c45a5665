"""Arrays of NumPy, torch and other DLPack libraries, to and from the library's tensors."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument

_DEFAULT_STREAM = 0


def _is_torch(array: object) -> bool:
    # Whoever holds a tensor has imported torch, and nobody else should have to.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def view(array: Any) -> _core.Tensor:
    """The array's own memory, or a dense copy if it is strided."""
    if _is_torch(array):
        return _core.Tensor.view(sys.modules["torch"].to_dlpack(array.detach().contiguous()))
    if isinstance(array, np.ndarray):
        dense = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
        if dense.dtype.name == "bfloat16":  # of ml_dtypes, which NumPy cannot export
            return _core.Tensor.view(dense.view(np.uint16), holds_bfloat16=True)
        if dense.dtype.name not in ("float32", "float16"):
            raise InvalidArgument(
                f"an array must hold float32, float16 or bfloat16, but holds {dense.dtype.name}"
            )
        return _core.Tensor.view(dense)
    if not hasattr(array, "__dlpack__"):
        raise InvalidArgument(
            f"expected a NumPy array or an array with DLPack, but got a {type(array).__name__}"
        )
    return _core.Tensor.view(array)


def host_view(array: Any) -> _core.Tensor:
    """As `view`, but a torch tensor on a GPU is first brought to the host."""
    return view(array.cpu() if _is_torch(array) else array)


def to_numpy(tensor: _core.Tensor) -> npt.NDArray[np.float32]:
    return np.asarray(tensor.export())


def current_stream(device: _core.Device) -> int | None:
    """The stream that torch is queueing work on; without torch, CUDA's default."""
    if device.is_host:
        return None
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return _DEFAULT_STREAM
    return int(torch.cuda.current_stream(device.index).cuda_stream)


def is_capturing(device: _core.Device) -> bool:
    """Whether torch is recording its current stream into a CUDA graph."""
    torch = sys.modules.get("torch")
    if device.is_host or torch is None or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device.index):
        return bool(torch.cuda.is_current_stream_capturing())


def write_like(
    array: Any,
    shape: Sequence[int],
    context: _core.Context,
    write: Callable[[_core.Tensor], None],
) -> Any:
    """A new array of the kind, type and device of `array`, which `write` fills on `context`."""
    if _is_torch(array) or isinstance(array, np.ndarray):
        result = array.new_empty(shape) if _is_torch(array) else _empty_numpy(array, shape)
        write(view(result))
        return result

    # DLPack says nothing of allocation or of the library's own streams.
    like = view(array)
    owner = _core.Context(like.device) if like.device.is_host else context
    tensor = owner.allocate(like.dtype, shape)
    write(tensor)
    context.synchronize()
    return _library_of(array).from_dlpack(tensor.export())


def _empty_numpy(array: npt.NDArray[Any], shape: Sequence[int]) -> npt.NDArray[Any]:
    return np.empty(shape, array.dtype.newbyteorder("="))


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    package = sys.modules.get(type(array).__module__.partition(".")[0])
    return package if hasattr(package, "from_dlpack") else np
