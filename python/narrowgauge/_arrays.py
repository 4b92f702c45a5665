"""Arrays of NumPy, torch and other DLPack libraries, to and from the library's tensors."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument

_DEFAULT_STREAM = 0
_PLAIN = ("float32", "float16", "int8", "uint8", "int32")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
_NIBBLES = ("int4", "float4_e2m1fn")


def _is_torch(array: object) -> bool:
    # Whoever holds a tensor has imported torch, and nobody else should have to.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def view(array: Any, holds: str | None = None, columns: int | None = None) -> _core.Tensor:
    """The array's own memory, or a dense copy if it is strided.

    `holds` names what uint8 stands for, if that is a type of 4 bits or a float of 8. `columns`
    counts the 4-bit codes along the last axis.
    """
    if not (_is_torch(array) or isinstance(array, np.ndarray | np.generic)):
        if not hasattr(array, "__dlpack__"):
            raise InvalidArgument(
                f"expected a NumPy array or an array with DLPack, but got a {type(array).__name__}"
            )
        return _core.Tensor.view(array)

    dense = _dense(array)
    name = _values.type_name(dense.dtype)
    holds = None if holds is None else _values.type_name(holds)
    if not _is_torch(dense) and (name in _NIBBLES or (name, holds) == ("int8", "int4")):
        return _core.Tensor.view(
            _pack_nibbles(dense), name if name in _NIBBLES else holds, dense.shape[-1]
        )
    if name == "uint8" and holds in (*_NIBBLES, *_FLOAT8):
        name = holds
    elif name == "float4_e2m1fn_x2":
        name = "float4_e2m1fn"
    elif name not in (*_PLAIN, *_FLOAT8, "bfloat16"):
        raise InvalidArgument(
            f"an array must hold float32, float16, bfloat16 or codes, but holds {name}"
        )
    # Only the plain types are ones that every version of both libraries can export.
    carrier = name if name in _PLAIN else "int16" if name == "bfloat16" else "uint8"
    if _is_torch(dense):
        torch = sys.modules["torch"]
        return _core.Tensor.view(
            torch.to_dlpack(dense.view(getattr(torch, carrier))), name, columns
        )
    return _core.Tensor.view(dense.view(carrier), name, columns)


def optional_view(array: Any) -> _core.Tensor | None:
    return None if array is None else view(array)


def host_view(array: Any, holds: str | None = None, columns: int | None = None) -> _core.Tensor:
    """As `view`, but a torch tensor on a GPU is first brought to the host."""
    if _is_torch(array):
        array = array.cpu()
        if holds == "int4" and _values.type_name(array.dtype) == "int8":
            array = array.numpy()
    return view(array, holds, columns)


def small_array(name: str, values: Any) -> npt.NDArray[Any]:
    """Numbers that are read on the host: a scalar, nested lists, or an array on any device."""
    if _is_torch(values):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    try:
        return np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{name} must be an array of numbers: {error}") from None


def parameter(name: str, values: Any) -> _core.Tensor:
    """As `host_view`, for floats that a layer is built with. Lists and float64 become float32."""
    is_wide = _values.type_name(getattr(values, "dtype", None)) == "float64"
    if not (is_wide or isinstance(values, list | tuple)):
        return host_view(values)
    array = small_array(name, values)
    if array.dtype.kind not in "fiu":
        raise InvalidArgument(f"{name} must be an array of numbers, but holds {array.dtype}")
    with np.errstate(over="ignore"):
        return view(array.astype(np.float32))


def optional_parameter(name: str, values: Any) -> _core.Tensor | None:
    return None if values is None else parameter(name, values)


def is_uint8(array: Any) -> bool:
    return _values.type_name(getattr(array, "dtype", None)) == "uint8"


def _dense(array: Any) -> Any:
    if _is_torch(array):
        return array.detach().contiguous()
    return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")


def _pack_nibbles(codes: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    """From one code in each byte to two."""
    if codes.ndim == 0:
        raise InvalidArgument("4-bit codes need an axis to be packed along")
    if codes.dtype == np.int8 and codes.size and not (codes.min() >= -8 and codes.max() <= 7):
        raise InvalidArgument(
            f"int4 codes are -8 to 7, but these are {codes.min()} to {codes.max()}"
        )
    nibbles = codes.view(np.uint8) & np.uint8(15)
    packed = np.ascontiguousarray(nibbles[..., ::2])
    packed[..., : codes.shape[-1] // 2] |= nibbles[..., 1::2] << np.uint8(4)
    return packed


def to_numpy(tensor: _core.Tensor) -> npt.NDArray[Any]:
    """A host tensor, in one of ml_dtypes' types if NumPy has none for it."""
    if tensor.dtype in _PLAIN:
        return np.asarray(tensor.export())
    data = np.asarray(tensor.as_bytes().export())
    if tensor.dtype in _NIBBLES:
        nibbles = np.stack([data & 15, data >> 4], axis=-1)
        data = nibbles.reshape(*data.shape[:-1], 2 * data.shape[-1])[..., : tensor.shape[-1]]
    return np.reshape(data.view(np.dtype(getattr(ml_dtypes, tensor.dtype))), tensor.shape)


def empty(like: Any, shape: Sequence[int], dtype: object) -> Any:
    """A new array of the kind and device of `like`. Codes of 4 bits get uint8, two to a byte."""
    name = _values.element_name(dtype)
    if name in _NIBBLES:
        name, shape = "uint8", [*shape[:-1], *(-(-extent // 2) for extent in shape[-1:])]
    if _is_torch(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], name))
    if not isinstance(like, np.ndarray):
        raise InvalidArgument(
            f"expected a NumPy array or a torch tensor, but got a {type(like).__name__}"
        )
    return np.empty(shape, getattr(ml_dtypes, name, name))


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
    dtype: str,
    context: _core.Context,
    write: Callable[[_core.Tensor], None],
) -> Any:
    """A new array of the kind and device of `array`, which `write` fills on `context`."""
    if _is_torch(array) or isinstance(array, np.ndarray):
        result = empty(array, shape, dtype)
        write(view(result))
        return result

    # DLPack says nothing of allocation or of the library's own streams.
    like = view(array)
    owner = _core.Context(like.device) if like.device.is_host else context
    tensor = owner.allocate(dtype, shape)
    write(tensor)
    context.synchronize()
    return _library_of(array).from_dlpack(tensor.export())


def _library_of(array: Any) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    package = sys.modules.get(type(array).__module__.partition(".")[0])
    return package if hasattr(package, "from_dlpack") else np
