"""A layer of attention, whole and as one rank has it, built from one seed."""

import dataclasses

import ml_dtypes
import numpy as np

from narrowgauge import (
    AttentionBatch,
    KvCache,
    Linear,
    SelfAttention,
    quantize,
)
from narrowgauge.attention import (
    Projections,
)
from narrowgauge.distributed import Parallel
from ranks import grid

Sequence = AttentionBatch.Sequence
WIDTH, HEADS, SIZE = 64, 8, 16


class Trial:
    """One rank's view of a split, with the same random numbers as all others."""

    def __init__(self, group, kind, device):
        groups = grid() if kind == "both" else (group, None) if kind == "tensor" else (None, group)
        self.parallel = Parallel(tensor=groups[0], context=groups[1])
        self.device = device
        self.random = np.random.default_rng(0)

    def normal(self, *shape, deviation=1.0):
        return (self.random.standard_normal(shape) * deviation).astype(np.float32)

    def weight(self, outputs, inputs, scheme="none"):
        # Rows of unlike size, so that one rank's statistics do not suit another.
        sizes = np.linspace(0.5, 2, outputs, dtype=np.float32)[:, None]
        return quantize(self.normal(outputs, inputs) * sizes / inputs**0.5, scheme)

    def linear(self, weight, bias=None, **options):
        return Linear(weight, bias, device=self.device, **options)

    def both(self, options):
        return options, dataclasses.replace(options, parallel=self.parallel)

    def projections(self, options, widths, scheme="none"):
        """The whole layer's and this rank's."""
        attended = options.heads * (getattr(options, "value_size", None) or options.head_size)
        inputs = [self.weight(width, WIDTH, scheme) for width in widths]
        output = self.weight(WIDTH, attended, scheme)
        biases, output_bias = [self.normal(width) for width in widths], self.normal(WIDTH)
        whole = Projections(
            list(map(self.linear, inputs, biases)), self.linear(output, output_bias)
        )
        own = Projections.sharded(
            self.both(options)[1],
            inputs,
            output,
            input_biases=biases,
            output_bias=output_bias,
            device=self.device,
        )
        return whole, own

    def caches(self, layers, **options):
        return [
            KvCache(
                [layer.cache_layer],
                1024,
                sequences=3,
                page_tokens=16,
                device=self.device,
                **options,
            )
            for layer in layers
        ]

    def batches(self, sequences, caches=None, form=AttentionBatch.appending, **options):
        groups = [{**options}, {**options, "context_ranks": self.parallel.context}]
        if caches is None:
            return [
                AttentionBatch.uncached(sequences, device=self.device, **each) for each in groups
            ]
        return [form(cache, sequences, **each) for cache, each in zip(caches, groups, strict=True)]

    def compare(self, layers, batches, dtype=np.float32):
        x = self.normal(batches[0].rows, WIDTH).astype(dtype)
        rows = batches[1].own_rows
        assert_close(layers[1](batches[1], x[rows]), layers[0](batches[0], x), rows)

    def compare_steps(self, layers, dtype=np.float32):
        """Prompts that do not divide, chunks, and generation that leaves ranks without tokens."""
        caches = self.caches(layers, dtype=dtype)
        for lengths in ([70, 0, 13], [9, 21, 1], [1, 1, 1], [0, 1], [0]):
            self.compare(layers, self.batches(lengths, caches), dtype)

    def own_heads(self, array, heads):
        """Of `[rows, heads, ...]`."""
        group = self.parallel.tensor
        if group is None:
            return array
        first = group.rank * heads // group.ranks
        return array[:, first : first + max(1, heads // group.ranks)]


def assert_close(own, whole, rows=slice(None)):
    """Ranks add in another order, which costs fp32 a few roundings and 16 bits one."""
    tolerance = 2e-5 if own.dtype == np.float32 else 2 * float(ml_dtypes.finfo(own.dtype).eps)
    own, whole = own.astype(np.float32), whole.astype(np.float32)
    assert own.shape == whole[rows].shape
    assert np.isfinite(own).all()
    np.testing.assert_allclose(own, whole[rows], rtol=0, atol=tolerance * abs(whole).max(initial=0))


def widths_of(options):
    key_heads = options.key_value_heads or options.heads
    size = options.head_size
    value_size = getattr(options, "value_size", None) or size
    return [options.heads * size, key_heads * size, key_heads * value_size]


def self_attention(trial, options, scheme="none", inner_norm=None):
    projections = trial.projections(options, [sum(widths_of(options))], scheme)
    pairs = zip(trial.both(options), projections, strict=True)
    return [SelfAttention(*pair, inner_norm=inner_norm) for pair in pairs]
