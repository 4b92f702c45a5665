"""The options of attention, and the tables behind them, which are NumPy arrays on the host."""

from typing import Any

import numpy as np
import numpy.typing as npt

from narrowgauge import _arrays, _core, _values
from narrowgauge._attention import Limits
from narrowgauge._attention_batch import FLAGS, table_of
from narrowgauge._attention_layers import InnerNorm, Projections
from narrowgauge._attention_options import (
    AlibiBias,
    BlockSparsity,
    Mask,
    Options,
    PairBias,
    QueryKeyNorm,
    RelativeBias,
    Score,
)
from narrowgauge._joint_attention import InputNorm, JointOptions, JointStream
from narrowgauge._latent_attention import Compression, LatentWeights, split_key_value_up
from narrowgauge._rope import Rope

__all__ = [
    "AlibiBias",
    "BlockSparsity",
    "Compression",
    "InnerNorm",
    "InputNorm",
    "JointOptions",
    "JointStream",
    "LatentWeights",
    "Limits",
    "Mask",
    "Options",
    "PairBias",
    "Projections",
    "QueryKeyNorm",
    "RelativeBias",
    "Rope",
    "Score",
    "alibi_slopes",
    "buckets_by_distance",
    "build_mask",
    "pack_mask",
    "rope_tables",
    "split_key_value_up",
]


def rope_tables(
    rope: Rope, positions: Any, *, length: int | None = None
) -> tuple[npt.NDArray[np.float32], npt.NDArray[np.float32]]:
    """Cosines and sines, each `[tokens, pairs]`, with the amplitude multiplied in.

    `positions` is `[tokens]`, or `[axes, tokens]` if the rotation has several. The rules that
    depend on the sequence's `length` take one more than the largest position by default.
    """
    native = _values.instance("rope", rope, Rope)._native()
    rows = np.atleast_2d(_arrays.small_array("positions", positions))
    table = table_of("positions", rows, (rope._axes, rows.shape[-1])).astype(np.int32)
    cos, sin = _core.rope_tables(native, table, _values.optional_integer("length", length))
    return _arrays.to_numpy(cos), _arrays.to_numpy(sin)


def alibi_slopes(heads: int, max_exponent: float = 8) -> npt.NDArray[np.float32]:
    """One for each head. If their number is a power of two, the last is 2^-`max_exponent`."""
    count, exponent = _values.integer("heads", heads), _values.real("max_exponent", max_exponent)
    return np.array(_core.alibi_slopes(count, exponent), np.float32)


def buckets_by_distance(
    count: int = 32, max_distance: int = 128, *, two_sided: bool = True
) -> npt.NDArray[np.int32]:
    """T5's bucket of each key's index less its query's, from -`max_distance` to `max_distance`.

    Half of the buckets hold one distance each, and the rest widen geometrically. Distances beyond
    share the bucket at their end. Later keys have half of all if `two_sided`, and else bucket 0.
    """
    buckets = _core.RelativeBuckets(
        _values.integer("count", count),
        _values.integer("max_distance", max_distance),
        bool(two_sided),
    )
    return np.array(_core.buckets_by_distance(buckets), np.int32)


def build_mask(
    mask: Mask, tokens: int, *, cached: int = 0, prefix_length: int = 0, head: int = 0
) -> npt.NDArray[np.bool_]:
    """`[tokens, keys]`: whether a new token of one sequence sees a key, in one query head."""
    subject = _core.MaskSubject(
        _values.integer("tokens", tokens),
        _values.integer("cached", cached),
        _values.integer("prefix_length", prefix_length),
        _values.integer("head", head),
    )
    native = _values.instance("mask", mask, Mask)._native()
    return _arrays.to_numpy(_core.build_mask(native, subject)).view(np.bool_)


def pack_mask(mask: Any) -> npt.NDArray[np.int32]:
    """From that to `[tokens, ceil(keys / 32)]`, with key j at bit `j % 32` of word `j // 32`."""
    flags = table_of("mask", mask, ("tokens", "keys"), FLAGS).astype(np.uint8)
    return _arrays.to_numpy(_core.pack_mask(_arrays.view(flags)))
