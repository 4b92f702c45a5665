"""The attention of diffusion models."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from narrowgauge import _arrays, _attention_batch, _core, _values
from narrowgauge._attention import AttendingLayer, Call
from narrowgauge._attention_batch import AttentionBatch
from narrowgauge._attention_options import QueryKeyNorm, native_heads, norm_tensors
from narrowgauge._errors import InvalidArgument
from narrowgauge._linear import Linear
from narrowgauge.distributed import Parallel, native_parallel


@dataclasses.dataclass(frozen=True, eq=False)
class InputNorm:
    """A layer norm of a stream's input.

    With `groups` it is a group norm: statistics then span all of a sequence's tokens, in each of
    so many runs of channels.
    """

    weight: Any = None
    bias: Any = None
    _: dataclasses.KW_ONLY
    groups: int | None = None
    epsilon: float = 1e-5

    def _native(self) -> _core.InputNorm:
        return _core.InputNorm(
            _values.optional_integer("groups", self.groups),
            _values.real("epsilon", self.epsilon),
            norm_tensors(self.weight, self.bias),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class JointStream:
    """What one kind of token passes through.

    Attributes:
        inputs: Side by side, their outputs are the queries, keys and values that the role has.
        output: Without one, the heads' results are the stream's.
        role: "both", "queries" or "keys_and_values".
    """

    inputs: Sequence[Linear]
    output: Linear | None = None
    _: dataclasses.KW_ONLY
    role: str = "both"
    input_norm: InputNorm | None = None
    norm: QueryKeyNorm | None = None

    def _native(self) -> _core.JointStream:
        inputs = _values.instance("inputs", self.inputs, list, tuple)
        return _core.JointStream(
            _values.choice("role", self.role, _core.JointRole),
            _values.optional_native("input_norm", self.input_norm, InputNorm),
            [_values.instance("an input projection", linear, Linear)._layer for linear in inputs],
            _values.optional_native("norm", self.norm, QueryKeyNorm),
            None if self.output is None else _values.instance("output", self.output, Linear)._layer,
        )


@dataclasses.dataclass(frozen=True)
class JointOptions:
    """The heads, and what both streams share.

    Attributes:
        key_value_heads: They divide `heads`, and by default are as many.
        scale: By default 1 / sqrt(head size).
        causal: Whether a token sees no later one, with the condition's tokens after the sample's.
        residual: Whether the sample's input is added to what its output projection gives.
        divisor: Divides the sample's result, after that.
        parallel: With tensor ranks, the projections are those of this rank's heads.
    """

    heads: int
    head_size: int
    _: dataclasses.KW_ONLY
    key_value_heads: int | None = None
    scale: float | None = None
    causal: bool = False
    residual: bool = False
    divisor: float = 1
    parallel: Parallel | None = None

    def _native(self) -> _core.JointOptions:
        return _core.JointOptions(
            native_heads(self.heads, self.head_size, self.key_value_heads),
            _values.optional_real("scale", self.scale),
            bool(self.causal),
            bool(self.residual),
            _values.real("divisor", self.divisor),
            native_parallel(self.parallel),
        )


class JointAttention(AttendingLayer):
    """A sample and its condition have weights of their own, and each query sees the keys of both.

    They may be an image and a text. The sample has queries, and one of the two has keys.
    """

    def __init__(
        self,
        options: JointOptions,
        sample: JointStream,
        condition: JointStream | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        self._layer = _core.JointAttention(
            _values.instance("options", options, JointOptions)._native(),
            _values.instance("sample", sample, JointStream)._native(),
            _values.optional_native("condition", condition, JointStream),
        )
        super().__init__(self._layer, self._layer.device, threads, options.parallel)
        self._sample_width = _result_width(sample, options)
        self._condition_width = _result_width(condition, options)

    def __call__(
        self,
        sample: Any,
        condition: Any = None,
        *,
        batch: AttentionBatch | None = None,
        condition_batch: AttentionBatch | None = None,
    ) -> Any:
        """Returns the sample's result, or a pair if there is a condition with queries.

        Each is `[sequences, tokens, features]`, unless its batch says otherwise. Batches are
        uncached and packed, and may have a `key_mask`. A captured call needs them, and so do
        context ranks.
        """
        with self._call() as call:
            rows, y = self._rows(call, sample, batch, self._sample_width)
            if condition is None:
                self._layer.forward(call.context, rows, None)
                return y
            other, other_y = self._rows(call, condition, condition_batch, self._condition_width)
            self._layer.forward(call.context, rows, other)
        return y if other_y is None else (y, other_y)

    def _rows(
        self, call: Call, x: Any, batch: AttentionBatch | None, width: int | None
    ) -> tuple[_core.JointRows, Any]:
        source = call.input(x)
        if batch is None:
            if len(source.shape) != 3:
                raise InvalidArgument(
                    "without its batch, a stream must be [sequences, tokens, features], but is "
                    f"{source.shape}"
                )
            sequences, tokens, _ = source.shape
            batch = AttentionBatch.uncached([tokens] * sequences, device=self.device)
        y = None if width is None else _arrays.empty(x, [*source.shape[:-1], width], source.dtype)
        target = None if y is None else call.output(y)
        return _core.JointRows(_attention_batch.unwrap(batch), source, target), y


def _result_width(stream: JointStream | None, options: JointOptions) -> int | None:
    if stream is None or stream.role == "keys_and_values":
        return None
    if stream.output:
        return stream.output.out_features
    group = options.parallel.tensor if options.parallel else None
    return options.heads // (group.ranks if group else 1) * options.head_size
