"""Reshaping quantized weights, and moving them to and from other engines' layouts.

All of it runs on the host. Results are NumPy arrays, with ml_dtypes' types where NumPy has none.
"""

from collections.abc import Sequence
from typing import Any, overload

import numpy.typing as npt

from narrowgauge import _core, _values
from narrowgauge._arrays import host_view, is_uint8, to_numpy
from narrowgauge._errors import InvalidArgument
from narrowgauge._weight import QuantizedWeight, unwrap, wrap

__all__ = [
    "column_parallel_shard",
    "from_mixed_input_layout",
    "join",
    "pack_int32",
    "pad",
    "quantize_fp8_rowwise",
    "quantize_per_channel",
    "reorder_head_major_qkv",
    "row_parallel_shard",
    "shuffle_rows",
    "swizzle_scales",
    "to_mixed_input_layout",
    "to_signed",
    "unpack_int32",
    "unshuffle_rows",
    "unswizzle_scales",
    "zero_offsets",
]

_Array = npt.NDArray[Any]


def join(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One after another along N, as for q, k and v. Each keeps its own scales."""
    return wrap(_core.join([unwrap(part) for part in parts]))


@overload
def pad(weight: QuantizedWeight, shape: Sequence[int]) -> QuantizedWeight: ...
@overload
def pad(weight: _Array, shape: Sequence[int]) -> _Array: ...
def pad(weight: Any, shape: Sequence[int]) -> Any:
    """Adds zeros at the end of each axis of a weight or an array. It never truncates."""
    extents = _values.shape(shape)
    if isinstance(weight, QuantizedWeight):
        return wrap(_core.pad(unwrap(weight), extents))
    return to_numpy(_core.pad(host_view(weight), extents))


def column_parallel_shard(
    weight: QuantizedWeight, rank: int, ranks: int, *, multiple: int = 1
) -> QuantizedWeight:
    """One of equal parts of N, padded to a `multiple`. Shard q, k and v before joining them."""
    return wrap(_core.column_parallel_shard(unwrap(weight), _shard(rank, ranks, multiple)))


def row_parallel_shard(
    weight: QuantizedWeight, rank: int, ranks: int, *, multiple: int = 1
) -> QuantizedWeight:
    """One of equal parts of K, padded to a `multiple` and to whole groups."""
    return wrap(_core.row_parallel_shard(unwrap(weight), _shard(rank, ranks, multiple)))


def _shard(*numbers: int) -> _core.Shard:
    return _core.Shard(*(_values.integer("a shard's number", number) for number in numbers))


@overload
def reorder_head_major_qkv(weight: QuantizedWeight, heads: int) -> QuantizedWeight: ...
@overload
def reorder_head_major_qkv(weight: _Array, heads: int) -> _Array: ...
def reorder_head_major_qkv(weight: Any, heads: int) -> Any:
    """From q, k and v of each head in turn, along the first axis, to all q, all k, all v."""
    count = _values.integer("heads", heads)
    if isinstance(weight, QuantizedWeight):
        return wrap(_core.reorder_head_major_qkv(unwrap(weight), count))
    return to_numpy(_core.reorder_head_major_qkv(host_view(weight), count))


def quantize_per_channel(weight: Any, element: str = "int8") -> tuple[_Array, _Array]:
    """TensorRT-LLM's weight-only codes and scales of `[N, K]` or `[E, N, K]`, in int8 or int4."""
    result = _core.quantize_per_channel(host_view(weight), _values.element_name(element))
    return to_numpy(result.codes), to_numpy(result.scales)


def quantize_fp8_rowwise(
    weight: Any, *, clamp: tuple[float, float] | None = None
) -> tuple[_Array, _Array]:
    """The e4m3 codes of `[N, K]` or `[E, N, K]`, and a float32 scale for each row."""
    result = _core.quantize_fp8_rowwise(host_view(weight), _values.clamp(clamp))
    return to_numpy(result.codes), to_numpy(result.scales)


def unpack_int32(words: Any, packing: str = "bits4") -> _Array:
    """The unsigned codes in int32 words along the last axis: "bits4", "bits8" or "awq"."""
    return to_numpy(_core.unpack_int32(host_view(words), _packing(packing)))


def pack_int32(codes: Any, packing: str = "bits4") -> _Array:
    return to_numpy(_core.pack_int32(host_view(codes), _packing(packing)))


def _packing(name: str) -> _core.WordPacking:
    return _values.choice("packing", name, _core.WordPacking)


def to_signed(codes: Any, bits: int, element: str = "int8") -> _Array:
    """uint8 codes or zero points u as u - 2^(bits - 1), in int8 or int4."""
    return to_numpy(_core.to_signed(host_view(codes), _bits(bits), _values.element_name(element)))


def zero_offsets(zeros: Any, scales: Any, bits: int) -> _Array:
    """uint8 zero points z as the offsets (2^(bits - 1) - z) x scale."""
    return to_numpy(_core.zero_offsets(host_view(zeros), host_view(scales), _bits(bits)))


def _bits(bits: int) -> int:
    return _values.integer("bits", bits, _values.INT32)


def to_mixed_input_layout(
    codes: Any, element: str, *, activation_bits: int = 16, architecture: int = 80
) -> _Array:
    """Signed codes `[K, N]` or `[E, K, N]` as the bytes that CUTLASS's mixed-input kernels read."""
    if is_uint8(codes):
        raise InvalidArgument(
            "to_mixed_input_layout takes int8 or int4 codes, not uint8; to_signed converts "
            "unsigned ones"
        )
    layout = _mixed_input(element, activation_bits, architecture)
    return to_numpy(_core.to_mixed_input_layout(host_view(codes, element), layout))


def from_mixed_input_layout(
    data: Any, element: str, *, activation_bits: int = 16, architecture: int = 80
) -> _Array:
    layout = _mixed_input(element, activation_bits, architecture)
    return to_numpy(_core.from_mixed_input_layout(host_view(data), layout))


def _mixed_input(element: str, activation_bits: int, architecture: int) -> _core.MixedInputLayout:
    capability = _values.integer("architecture", architecture, _values.INT32)
    return _core.MixedInputLayout(_values.element_name(element), _bits(activation_bits), capability)


def swizzle_scales(scales: Any, layout: str) -> _Array:
    """One-byte scales `[..., rows, columns]`, flat in "swizzled_128x4" or "swizzled_8x4" tiles."""
    return to_numpy(_core.swizzle_scales(host_view(scales), _values.scale_layout(layout)))


def unswizzle_scales(swizzled: Any, layout: str, shape: Sequence[int]) -> _Array:
    tiles = _values.scale_layout(layout)
    return to_numpy(_core.unswizzle_scales(host_view(swizzled), tiles, _values.shape(shape)))


def shuffle_rows(matrix: Any, *, epilogue_tile: int = 128) -> _Array:
    """Reorders rows for a kernel with a transposed epilogue."""
    tile = _values.integer("epilogue_tile", epilogue_tile)
    return to_numpy(_core.shuffle_rows(host_view(matrix), tile))


def unshuffle_rows(matrix: Any, *, epilogue_tile: int = 128) -> _Array:
    tile = _values.integer("epilogue_tile", epilogue_tile)
    return to_numpy(_core.unshuffle_rows(host_view(matrix), tile))
