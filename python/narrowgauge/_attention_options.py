"""What a layer of attention is, less its projections.

Query i and key j count from the start of their sequence. Parameters are finite: arrays of any
float type, or lists.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._rope import Rope
from narrowgauge.distributed import Parallel, native_parallel


def native_heads(
    heads: int, head_size: int, key_value_heads: int | None, value_size: int | None = None
) -> _core.Heads:
    return _core.Heads(
        _values.integer("heads", heads),
        _values.integer("key_value_heads", heads if key_value_heads is None else key_value_heads),
        _values.integer("head_size", head_size),
        _values.optional_integer("value_size", value_size),
    )


def norm_tensors(weight: Any, bias: Any) -> _core.NormTensors:
    tensors = _core.NormTensors()
    tensors.weight = _arrays.optional_parameter("a norm's weight", weight)
    tensors.bias = _arrays.optional_parameter("a norm's bias", bias)
    return tensors


@dataclasses.dataclass(frozen=True, eq=False)
class QueryKeyNorm:
    """The norm of queries, and that of keys. Absent weights are 1, and absent biases 0.

    Attributes:
        kind: "rms" or "layer".
        span: "head" takes each head on its own, with parameters `[size]`. "distinct_heads" does
            so with parameters `[heads, size]`, and "all_heads" takes all together, with the same.
    """

    query_weight: Any = None
    key_weight: Any = None
    _: dataclasses.KW_ONLY
    query_bias: Any = None
    key_bias: Any = None
    kind: str = "rms"
    epsilon: float = 1e-6
    span: str = "head"

    def _native(self) -> _core.QueryKeyNorm:
        norm = _core.HeadNorm(
            _values.choice("kind", self.kind, _core.NormKind),
            _values.real("epsilon", self.epsilon),
            _values.choice("span", self.span, _core.NormSpan),
        )
        return _core.QueryKeyNorm(
            norm,
            norm_tensors(self.query_weight, self.query_bias),
            norm_tensors(self.key_weight, self.key_bias),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class AlibiBias:
    """Adds slope x (j - i)."""

    slopes: Any
    """`[heads]`; see `alibi_slopes`."""

    def _native(self) -> _core.AlibiBias:
        return _core.AlibiBias(_arrays.parameter("slopes", self.slopes))


@dataclasses.dataclass(frozen=True, eq=False)
class RelativeBias:
    """Adds the weight of the bucket that j - i falls in; see `buckets_by_distance`."""

    weights: Any
    """`[buckets, heads]`, as T5 stores them."""
    _: dataclasses.KW_ONLY
    max_distance: int = 128
    two_sided: bool = True

    def _native(self) -> _core.RelativeBias:
        weights = _arrays.parameter("weights", self.weights)
        if len(weights.shape) != 2:
            raise InvalidArgument(f"weights must be [buckets, heads], but are {weights.shape}")
        distance = _values.integer("max_distance", self.max_distance)
        buckets = _core.RelativeBuckets(weights.shape[0], distance, bool(self.two_sided))
        return _core.RelativeBias(weights, buckets)


@dataclasses.dataclass(frozen=True, eq=False)
class PairBias:
    """Adds `table[head, i, j]`."""

    table: Any
    """`[heads, n, n]`. A longer sequence than n is an error."""

    def _native(self) -> _core.PairBias:
        return _core.PairBias(_arrays.parameter("table", self.table))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Score:
    """What becomes of a dot product on its way to the softmax, in this order."""

    scale: float | None = None
    """Multiplies it; by default 1 / sqrt(head size)."""
    logn_length: int | None = None
    """So does max(1, ln(i + 1) / ln(logn_length))."""
    softcap: float | None = None
    """x becomes softcap x tanh(x / softcap)."""
    bias: AlibiBias | RelativeBias | PairBias | None = None
    sinks: Any = None
    """`[heads]`: one more score for each softmax, which has no value."""

    def _native(self) -> _core.ScoreOptions:
        score = _core.ScoreOptions()
        score.scale = _values.optional_real("scale", self.scale)
        score.softcap = _values.optional_real("softcap", self.softcap)
        score.logn_length = _values.optional_integer("logn_length", self.logn_length)
        if self.bias is not None:
            kinds = (AlibiBias, RelativeBias, PairBias)
            score.bias = _values.instance("bias", self.bias, *kinds)._native()
        score.sinks = _arrays.optional_parameter("sinks", self.sinks)
        return score


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSparsity:
    """With tokens in blocks, a query of head h in block I sees only some blocks J.

    They are those for which I - J < `local_blocks`, or J + h x `head_step` + 1 is a multiple of
    `stride`. `block_tokens` is a multiple of 16, and a `head_step` of 0 makes all heads alike.
    """

    block_tokens: int = 64
    local_blocks: int = 16
    stride: int = 8
    head_step: int = 0

    def _native(self) -> _core.BlockSparsity:
        fields = dataclasses.asdict(self).items()
        return _core.BlockSparsity(*(_values.integer(*field, _values.INT32) for field in fields))


@dataclasses.dataclass(frozen=True)
class Mask:
    """A token sees the keys that all of these, and the masks of its batch, let through.

    Attributes:
        extent: Where they end: "causal" with its own, "prefix" with that or the sequence's prefix,
            "all" with the last new token's, and "cross" with the cached ones.
        window: The most keys up to the token's own, that one included.
        sink_tokens: So many of them, but not all, are the sequence's first instead of its latest.
        shifts_positions: Whether tokens are rotated for their rank in the window, as in
            StreamingLLM, so that sink tokens never fall further behind than it is long.
    """

    extent: str = "causal"
    _: dataclasses.KW_ONLY
    window: int | None = None
    sink_tokens: int = 0
    shifts_positions: bool = False
    sparsity: BlockSparsity | None = None

    def _native(self) -> _core.MaskOptions:
        mask = _core.MaskOptions()
        mask.extent = _values.choice("extent", self.extent, _core.MaskExtent)
        if self.window is not None:
            mask.window = _core.Window(
                _values.integer("window", self.window),
                _values.integer("sink_tokens", self.sink_tokens),
                bool(self.shifts_positions),
            )
        elif self.sink_tokens or self.shifts_positions:
            raise InvalidArgument("sink_tokens and shifts_positions need a window, but it is None")
        mask.sparsity = _values.optional_native("sparsity", self.sparsity, BlockSparsity)
        return mask


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The heads, and then what happens to them, in the order in which it does.

    Attributes:
        heads: Of queries.
        head_size: Of a query or a key.
        key_value_heads: They divide `heads`, and by default are as many.
        value_size: Of a value and of an output, if that is less than `head_size`.
        latent: Whether a value is the first channels of its key, which is then all that is cached.
        clip: Limits the magnitude of queries, keys and values, but for those of an encoder.
        math: Over an fp8 cache, "fast" permits rounding queries and the softmax's weights to fp8.
        parallel: The rest describes the whole layer, of which this rank then runs a share.
    """

    heads: int
    head_size: int
    _: dataclasses.KW_ONLY
    key_value_heads: int | None = None
    value_size: int | None = None
    latent: bool = False
    clip: float | None = None
    norm: QueryKeyNorm | None = None
    rope: Rope | None = None
    score: Score = dataclasses.field(default_factory=Score)
    mask: Mask = dataclasses.field(default_factory=Mask)
    math: str = "exact"
    parallel: Parallel | None = None

    def _native(self) -> _core.AttentionOptions:
        heads = native_heads(self.heads, self.head_size, self.key_value_heads, self.value_size)
        options = _core.AttentionOptions(heads)
        options.latent = bool(self.latent)
        options.clip = _values.optional_real("clip", self.clip)
        options.norm = _values.optional_native("norm", self.norm, QueryKeyNorm)
        options.rope = _values.optional_native("rope", self.rope, Rope)
        options.score = _values.instance("score", self.score, Score)._native()
        options.mask = _values.instance("mask", self.mask, Mask)._native()
        options.math = _values.choice("math", self.math, _core.Math)
        options.parallel = native_parallel(self.parallel)
        return options
