"""DeepSeek's multi-head latent attention."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import numpy.typing as npt

from narrowgauge import _arrays, _core, _values, _weight
from narrowgauge._attention import CachingLayer, step_of
from narrowgauge._attention_batch import AttentionBatch
from narrowgauge._attention_options import Mask, Score
from narrowgauge._linear import Linear
from narrowgauge._rope import Rope
from narrowgauge._weight import QuantizedWeight
from narrowgauge.distributed import Parallel, native_parallel


@dataclasses.dataclass(frozen=True, eq=False)
class Compression:
    """A projection to a latent vector, and the weight of that vector's RMS norm."""

    down: Linear
    norm: Any

    def _native(self) -> _core.Compression:
        down = _values.instance("down", self.down, Linear)
        return _core.Compression(down._layer, _arrays.parameter("norm", self.norm))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LatentWeights:
    """A key has channels of its own head, and then channels that all heads share. So has a query.

    All sizes follow from the shapes.

    Attributes:
        query_compression: `q_a_proj` and `q_a_layernorm`.
        query: `q_b_proj`, or without those, `q_proj`.
        key_value_compression: `kv_a_proj_with_mqa` and `kv_a_layernorm`. The shared channels
            follow the latent vector.
        key_value_up: `kv_b_proj`: for each head, the rows of its own key channels and then those
            of its value.
    """

    query_compression: Compression | None = None
    query: Linear
    key_value_compression: Compression
    key_value_up: QuantizedWeight
    output: Linear

    def _native(self) -> _core.LatentWeights:
        of_keys = _values.instance("key_value_compression", self.key_value_compression, Compression)
        return _core.LatentWeights(
            _values.optional_native("query_compression", self.query_compression, Compression),
            _values.instance("query", self.query, Linear)._layer,
            of_keys._native(),
            _weight.unwrap(self.key_value_up),
            _values.instance("output", self.output, Linear)._layer,
        )


class LatentAttention(CachingLayer):
    """Caches only a token's latent vector and shared channels.

    Whole prompts expand those to keys and values for each head. In any other batch, and over a
    quantized cache, queries are brought to the latent vectors instead.

    Args:
        rope: Of the shared channels, from which `first_channel` counts.
        epsilon: Of both norms.
        score: The usual scale is that of a head's whole query. With YaRN, DeepSeek multiplies it
            by the square of `gain(mscale_all_dim)`.
        dtype: The float type that `key_value_up` is decoded to, best that of the activations. By
            default it is the weight's own or, if that is quantized, float32 on a CPU and bfloat16
            on a GPU.
        parallel: With tensor ranks, `heads` counts all, and `query`, `key_value_up` and `output`
            are those of this rank's heads.
    """

    def __init__(
        self,
        heads: int,
        weights: LatentWeights,
        *,
        rope: Rope | None = None,
        epsilon: float = 1e-6,
        score: Score | None = None,
        mask: Mask | None = None,
        dtype: object = None,
        parallel: Parallel | None = None,
        threads: int | None = None,
    ) -> None:
        options = _core.LatentOptions(
            _values.integer("heads", heads),
            _values.optional_native("rope", rope, Rope),
            _values.real("epsilon", epsilon),
            _values.instance("score", Score() if score is None else score, Score)._native(),
            _values.instance("mask", Mask() if mask is None else mask, Mask)._native(),
            None if dtype is None else _values.dtype_name(dtype),
            native_parallel(parallel),
        )
        native = _values.instance("weights", weights, LatentWeights)._native()
        self._layer = _core.LatentAttention(native, options)
        self._width = weights.output.out_features
        super().__init__(
            self._layer, self._layer.device, self._layer.cache_layer(), threads, parallel
        )

    def __call__(self, batch: AttentionBatch, x: Any, *, layer: int = 0) -> Any:
        """Maps `[..., K]`, whose leading axes are the batch's rows, to an array of the same kind.

        The batch is an appending or an uncached one, and `layer` is this one's number in its cache.
        Rows of padding must be finite, and what they give is of no use.
        """
        with self._call() as call:
            step = step_of(batch, layer)
            source = call.input(x)
            y = _arrays.empty(x, [*source.shape[:-1], self._width], source.dtype)
            self._layer.forward(call.context, step, source, call.output(y))
        return y


def split_key_value_up(
    weight: QuantizedWeight, heads: int, key_channels: int
) -> tuple[npt.NDArray[np.float32], npt.NDArray[np.float32]]:
    """Decodes a `kv_b_proj` to `[heads, key_channels, rank]` and `[heads, value size, rank]`.

    These turn a latent vector into each head's own key channels, and into its value.
    """
    keys, values = _core.split_key_value_up(
        _weight.unwrap(weight),
        _values.integer("heads", heads),
        _values.integer("key_channels", key_channels),
    )
    return _arrays.to_numpy(keys), _arrays.to_numpy(values)
