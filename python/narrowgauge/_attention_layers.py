"""Attention between `Linear` layers of any schemes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from narrowgauge import _arrays, _core, _values, _weight
from narrowgauge._activations import QuantizedTensor
from narrowgauge._adapter import AdapterLists, adapted_rows
from narrowgauge._attention import CachingLayer, Call, step_of
from narrowgauge._attention_batch import AttentionBatch
from narrowgauge._attention_options import Options, norm_tensors
from narrowgauge._errors import InvalidArgument
from narrowgauge._joint_attention import JointOptions
from narrowgauge._linear import Linear
from narrowgauge._weight import QuantizedWeight
from narrowgauge.distributed import Parallel


@dataclasses.dataclass(frozen=True)
class Projections:
    """The products around attention, on one device."""

    inputs: Sequence[Linear]
    """Side by side they give the queries, keys and values: one fused, three, or any split."""
    output: Linear
    """If its scheme quantizes activations, as to FP8 or FP4, attention's result enters it so."""

    @classmethod
    def sharded(
        cls,
        options: Options | JointOptions,
        inputs: Sequence[QuantizedWeight],
        output: QuantizedWeight,
        *,
        input_biases: Sequence[Any] | None = None,
        output_bias: Any = None,
        device: str = "cpu",
        math: str = "exact",
    ) -> Projections:
        """From the whole layer's weights, those of this rank in `options.parallel.tensor`.

        `input_biases` has a bias, or None, for each of `inputs`.
        """
        if isinstance(options, JointOptions):
            options = Options(
                options.heads,
                options.head_size,
                key_value_heads=options.key_value_heads,
                parallel=options.parallel,
            )
        native = _options(options)
        whole = _with_biases(inputs, input_biases)
        linear = functools.partial(Linear, device=device, math=math)
        return cls(
            [
                linear(_weight.wrap(own.weight), own.bias and _arrays.to_numpy(own.bias))
                for own in _core.shard_attention_inputs(native, whole)
            ],
            linear(
                _weight.wrap(_core.shard_attention_output(native, _weight.unwrap(output))),
                output_bias,
                input_ranks=options.parallel.tensor if options.parallel else None,
            ),
        )

    def _native(self) -> _core.AttentionProjections:
        inputs = _values.instance("inputs", self.inputs, list, tuple)
        return _core.AttentionProjections(
            [_values.instance("an input projection", linear, Linear)._layer for linear in inputs],
            _values.instance("output", self.output, Linear)._layer,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class InnerNorm:
    """An "rms" or "layer" norm of all heads' results together, before the output projection."""

    weight: Any = None
    bias: Any = None
    _: dataclasses.KW_ONLY
    kind: str = "rms"
    epsilon: float = 1e-6

    def _native(self) -> _core.InnerNorm:
        return _core.InnerNorm(
            _values.choice("kind", self.kind, _core.NormKind),
            _values.real("epsilon", self.epsilon),
            norm_tensors(self.weight, self.bias),
        )


class _ProjectedAttention(CachingLayer):
    def __init__(
        self,
        native: _core.SelfAttention | _core.CrossAttention,
        width: int,
        threads: int | None,
        parallel: Parallel | None,
    ) -> None:
        attention = native.attention()
        super().__init__(native, attention.device, attention.cache_layer(), threads, parallel)
        self._layer = native
        self._width = width

    def __call__(
        self,
        batch: AttentionBatch,
        x: Any,
        dtype: object = None,
        *,
        layer: int = 0,
        adapters: AdapterLists = None,
        skip: bool = False,
    ) -> Any:
        """Maps `[..., K]`, whose leading axes are the batch's rows, to an array of the same kind.

        Rows of padding must be finite, and what they give is of no use.

        Args:
            batch: A reading one for cross attention, and otherwise appending or uncached.
            x: Floats, or a `QuantizedTensor` that every input projection takes.
            dtype: Of the activations and the result: by default that of `x`, or else float32.
            layer: Its number in the batch's cache.
            adapters: As for a `Linear`, but a run may also have a list of them. Each adapter
                changes the projection that it was built for.
            skip: Returns a copy of `x`, and caches nothing, so later steps of these sequences
                must skip the layer too.
        """
        with self._call() as call:
            step, runs = step_of(batch, layer), adapted_rows(adapters, batch.rows)
            source = _source(call, x)
            if isinstance(source, _core.Tensor):
                like, rows, usual = x, source.shape[:-1], source.dtype
            else:
                like, rows, usual = x.codes, list(x.shape[:-1]), "float32"
            name = _values.dtype_name(usual if dtype is None else dtype)
            y = _arrays.empty(like, [*rows, self._width], name)
            self._layer.forward(call.context, step, source, call.output(y), runs, bool(skip))
        return y


class SelfAttention(_ProjectedAttention):
    """Projects its input to queries, keys and values, attends, and projects the result.

    `vision` is for CogVLM: the projections of the tokens that a batch marks as such.
    """

    def __init__(
        self,
        options: Options,
        projections: Projections,
        *,
        inner_norm: InnerNorm | None = None,
        vision: Projections | None = None,
        threads: int | None = None,
    ) -> None:
        weights = _weights(projections, inner_norm)
        weights.vision = _values.optional_native("vision", vision, Projections)
        native = _core.SelfAttention(_options(options), weights)
        super().__init__(native, projections.output.out_features, threads, options.parallel)


class CrossAttention(_ProjectedAttention):
    """Queries come from its input, and keys and values from an encoder's output.

    The mask's extent is taken to be "cross". A projection that gives both kinds runs whole for
    each, so separate ones are faster.
    """

    def __init__(
        self,
        options: Options,
        projections: Projections,
        *,
        inner_norm: InnerNorm | None = None,
        threads: int | None = None,
    ) -> None:
        self._cross = _core.CrossAttention(_options(options), _weights(projections, inner_norm))
        super().__init__(self._cross, projections.output.out_features, threads, options.parallel)

    def store(
        self, batch: AttentionBatch, encoded: Any, *, layer: int = 0, adapters: AdapterLists = None
    ) -> None:
        """Caches the encoder's keys and values, once. The batch appends the encoder's tokens."""
        with self._call() as call:
            step, runs = step_of(batch, layer), adapted_rows(adapters, batch.rows)
            self._cross.store(call.context, step, _source(call, encoded), runs)


def _options(options: Options) -> _core.AttentionOptions:
    return _values.instance("options", options, Options)._native()


def _with_biases(
    weights: Sequence[QuantizedWeight], biases: Sequence[Any] | None
) -> list[_core.WeightAndBias]:
    count = len(_values.instance("inputs", weights, list, tuple))
    biases = (
        [None] * count if biases is None else _values.instance("input_biases", biases, list, tuple)
    )
    if len(biases) != count:
        raise InvalidArgument(f"the {count} inputs need as many biases, but got {len(biases)}")
    return [
        _core.WeightAndBias(_weight.unwrap(weight), _arrays.optional_parameter("a bias", bias))
        for weight, bias in zip(weights, biases, strict=True)
    ]


def _weights(projections: Projections, inner_norm: InnerNorm | None) -> _core.AttentionWeights:
    native = _values.instance("projections", projections, Projections)._native()
    weights = _core.AttentionWeights(native)
    weights.inner_norm = _values.optional_native("inner_norm", inner_norm, InnerNorm)
    return weights


def _source(call: Call, x: Any) -> _core.Tensor | _core.QuantizedTensor:
    return x._native() if isinstance(x, QuantizedTensor) else call.input(x)
