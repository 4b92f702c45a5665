"""Attention refuses what it cannot honour, and says why."""

import dataclasses

import numpy as np
import pytest

from attending import Sequence, cache_for, linear
from narrowgauge import (
    Adapter,
    AdapterPart,
    Attention,
    AttentionBatch,
    CrossAttention,
    InvalidArgument,
    KvCache,
    SelfAttention,
    attention,
    ops,
)
from narrowgauge.attention import (
    AlibiBias,
    BlockSparsity,
    InnerNorm,
    Limits,
    Mask,
    Options,
    PairBias,
    Projections,
    QueryKeyNorm,
    RelativeBias,
    Rope,
    Score,
)
from oracles import normal

OPTIONS = Options(4, 8, key_value_heads=2)
Q, K, V = normal(5, 32), normal(5, 16, seed=1), normal(5, 16, seed=2)
SHIFTING = Mask(window=4, sink_tokens=1, shifts_positions=True)
NAN = float("nan")


def layer_with(**changes):
    return Attention(dataclasses.replace(OPTIONS, **changes))


def uncached(**entry):
    return AttentionBatch.uncached([Sequence(5, **entry)])


def refused(message):
    return pytest.raises(InvalidArgument, match=message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_value_heads": 3}, "must divide the 4 query heads, got 3"),
        ({"key_value_heads": 0}, "must divide"),
        ({"heads": 0}, "query heads, got 0"),
        ({"heads": 2.0}, "heads must be an integer"),
        ({"head_size": 257}, "head size must be from 1 to 256"),
        ({"value_size": 9}, "value size must be from 1 to 8"),
        ({"clip": 0}, "clip must be finite and positive"),
        ({"norm": QueryKeyNorm(normal(7))}, "query norm's weight must have the shape"),
        ({"norm": QueryKeyNorm(key_bias=normal(8), span="all_heads")}, "key norm's bias must have"),
        ({"norm": QueryKeyNorm(normal(8) * NAN)}, "must be finite"),
        ({"norm": QueryKeyNorm(epsilon=-1)}, "epsilon must be finite and not negative"),
        ({"norm": QueryKeyNorm(kind="group")}, "kind must be one of rms, layer"),
        ({"rope": Rope(5)}, "width must be even"),
        ({"rope": Rope(10)}, "does not fit a head of 8"),
        ({"rope": Rope(4, first_channel=5)}, "does not fit a head of 8"),
        ({"rope": Rope(8, base=1)}, "base must be finite and above 1"),
        ({"rope": Rope(8, amplitude=NAN)}, "amplitude must be finite and positive"),
        ({"rope": Rope(8, scaling=Rope.Linear(0))}, "factor must be finite and positive"),
        ({"rope": Rope(8, scaling=Rope.Linear(1e-40))}, "angle must be finite"),
        ({"rope": Rope(8, scaling=Rope.Linear(1e-37))}, "angle must be finite"),
        ({"rope": Rope(8, scaling=Rope.Yarn(1e-40, 9))}, "angle must be finite"),
        ({"rope": Rope(8, scaling=Rope.Llama3(1e-40, 9))}, "angle must be finite"),
        ({"rope": Rope(2, scaling=Rope.LongRope([1], [1e-40], 9))}, "angle must be finite"),
        ({"rope": Rope(8, scaling=Rope.Dynamic(2, 0))}, "original context"),
        ({"rope": Rope(8, scaling=Rope.Yarn(2, 9, low_turns=40))}, "at least low_turns"),
        ({"rope": Rope(8, scaling=Rope.LongRope([1], [1], 9))}, "factors for the 4 pairs"),
        ({"rope": Rope(8, scaling="yarn")}, "scaling must be a Rope.Linear or"),
        ({"rope": Rope(8, sections=[1, 1, 1])}, "add up to the 4 pairs"),
        ({"rope": Rope(8, interleaved=True)}, "interleaved describes sections"),
        ({"rope": Rope(6, pairing="two_dimensional")}, "multiple of 4"),
        ({"rope": 8}, "rope must be a Rope"),
        ({"score": Score(scale=0)}, "scale must be finite and positive"),
        ({"score": Score(scale=float("inf"))}, "scale must be finite and positive"),
        ({"score": Score(softcap=-1)}, "softcap must be finite and positive"),
        ({"score": Score(logn_length=1)}, "logn must be at least 2"),
        ({"score": Score(sinks=["1"] * 4)}, "sinks must be an array of numbers"),
        ({"score": Score(sinks=[1e300] * 4)}, "sinks must be finite"),
        ({"score": Score(sinks=normal(2))}, "sinks must have the shape"),
        ({"score": Score(bias=AlibiBias(normal(3)))}, "slopes must have the shape"),
        ({"score": Score(bias=RelativeBias(normal(32, 3)))}, "weights must have the shape"),
        ({"score": Score(bias=RelativeBias(normal(32)))}, r"must be \[buckets, heads\]"),
        ({"score": Score(bias=RelativeBias(normal(32, 4), max_distance=3))}, "largest distance"),
        ({"score": Score(bias=PairBias(normal(4, 5, 6)))}, "bias table must have the shape"),
        ({"score": Score(bias=normal(4))}, "bias must be a AlibiBias or"),
        ({"mask": Mask(window=0)}, "window must have 1 to"),
        ({"mask": Mask(window=4, sink_tokens=4)}, "must be 0 to 3, got 4"),
        ({"mask": Mask(sink_tokens=4)}, "need a window"),
        ({"mask": Mask(sparsity=BlockSparsity(block_tokens=20))}, "multiple of 16"),
        ({"mask": Mask(sparsity=BlockSparsity(stride=0))}, "at least 1"),
        ({"mask": Mask("bidirectional")}, "extent must be one of"),
        ({"mask": Mask("cross", window=4)}, "takes no window"),
        ({"mask": Mask("cross"), "rope": Rope(8)}, "takes no rotation"),
        ({"mask": SHIFTING}, "needs a rotation"),
        ({"mask": SHIFTING, "rope": Rope(8, scaling=Rope.Dynamic(2, 9))}, "does not depend on"),
    ],
)
def test_unsound_options(changes, message):
    with refused(message):
        layer_with(**changes)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((Q[:4], K, V), r"queries must be \[..., 32\] or \[..., 4, 8\] with the batch's 5 rows"),
        ((Q, Q, V), "keys must be"),
        ((Q, K, V.reshape(5, 4, 4)), "values must be"),
        ((Q[0, 0, ...], K, V), "queries must be"),
        ((Q, K.astype(np.float16), V), "keys must be float32"),
        ((Q.astype(np.int8), K, V), "queries must be float32, float16 or bfloat16"),
        ((Q,), "needs keys"),
        ((Q, K), "needs values"),
    ],
)
def test_unsound_arrays(arrays, message):
    with refused(message):
        layer_with()(uncached(), *arrays)


@pytest.mark.parametrize(
    ("changes", "entry", "message"),
    [
        ({}, {"prefix_length": 2}, "has a prefix, but the layer's mask is causal"),
        ({"score": Score(bias=PairBias(normal(4, 4, 4)))}, {}, "5 tokens outgrows the bias table"),
        ({"rope": Rope(8)}, {"positions": np.zeros((3, 5), int)}, "rotation has 1 axes"),
        ({"rope": Rope(8), "mask": SHIFTING}, {}, "needs a cache with that very window"),
        ({"mask": Mask("cross")}, {}, "cross attention needs a batch that reads"),
        ({"latent": True}, {}, "finds its values in the keys"),
        ({}, {"vision": [1, 0]}, r"vision must be \[5\]"),
    ],
)
def test_a_batch_that_the_layer_cannot_serve(changes, entry, message):
    with refused(message):
        layer_with(**changes)(uncached(**entry), Q, K, V)


def test_a_cache_that_the_layer_cannot_use():
    layer = layer_with()
    for cache, number, message in [
        (cache_for(layer_with(key_value_heads=4)), 0, "needs a cache of 2 heads"),
        (cache_for(layer_with(mask=Mask(window=3))), 0, "the cache keeps only a window of 3"),
        (cache_for(layer, dtype="float16"), 0, "cache is for activations of float16"),
        (cache_for(layer), 1, "layer"),
        (KvCache([layer.cache_layer], 5, device="reference"), 0, "reference"),
    ]:
        with refused(message):
            layer(AttentionBatch.appending(cache, [5]), Q, K, V, layer=number)
        with refused(message):
            layer.prepare(Limits(5, "float32", cache=cache, layer=number))


def test_each_call_needs_its_kind_of_batch():
    layer, cross = layer_with(), layer_with(mask=Mask("cross"))
    cache = cache_for(cross)
    with refused("no keys are cached"):
        AttentionBatch.reading(cache, [5])
    with refused("only be stored by a batch that appends"):
        cross.store(uncached(), K, V)
    cross.store(AttentionBatch.appending(cache, [5]), K, V)
    reading = AttentionBatch.reading(cache, [5])
    with refused("takes none"):
        cross(reading, Q, K, V)
    with refused("needs a layer of cross attention"):
        layer(reading, Q, K, V)
    cache.release(0)
    with refused("cache has changed"):
        cross(reading, Q)


def test_a_refused_call_may_be_repeated_on_its_batch():
    layer = layer_with()
    batch = AttentionBatch.appending(cache_for(layer), [5])
    with refused("values must be"):
        layer(batch, Q, K, Q)
    np.testing.assert_allclose(layer(batch, Q, K, V), layer(uncached(), Q, K, V), atol=1e-6)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(2**20 + 1, "float32"), "number of rows must be 0 to 1048576"),
        (Limits(1, "float32", sequences=0), "number of sequences"),
        (Limits(1, "float32", keys=-1), "number of keys"),
        (Limits(1, "int8"), "dtype must be one of"),
        (16, "limits must be a Limits"),
    ],
)
def test_unsound_limits(limits, message):
    with refused(message):
        layer_with().prepare(limits)


def projections(*shapes, device="cpu", scheme="none"):
    *inputs, output = (linear(device, normal(*shape), scheme=scheme) for shape in shapes)
    return Projections(inputs, output)


def test_projections_that_do_not_fit():
    sound = projections((64, 12), (12, 32))
    elsewhere = projections((64, 12), (12, 32), device="reference")
    for arguments, message in [
        ({"projections": projections((12, 32))}, "got 0 in all"),
        ({"projections": projections((60, 12), (12, 32))}, "32 features of queries, 16 of keys"),
        ({"projections": projections((64, 12), (12, 30))}, "must take 32 features, got 30"),
        ({"projections": projections((32, 12), (32, 9), (12, 32))}, "agree in its width"),
        ({"projections": Projections(elsewhere.inputs, sound.output)}, "on one device"),
        ({"projections": Projections(sound.output, sound.output)}, "inputs must be a list"),
        ({"vision": projections((64, 12), (11, 32))}, "vision must give 12 features"),
        ({"inner_norm": InnerNorm(normal(12))}, "inner norm's weight must have the shape"),
        ({"options": dataclasses.replace(OPTIONS, mask=Mask("cross"))}, "needs a CrossAttention"),
    ]:
        with refused(message):
            SelfAttention(**{"options": OPTIONS, "projections": sound, **arguments})
    with refused("takes no rotation"):
        CrossAttention(dataclasses.replace(OPTIONS, rope=Rope(8)), sound)


@pytest.mark.parametrize("rows", [(3, 4), (1, 12), (1, 3, 4), (3, 4, 1)])
def test_padded_rows_must_begin_with_the_sequences(rows):
    batch = AttentionBatch.uncached([3, 1, 2, 3], padded_tokens=3)
    q, k = normal(4, 3, 32), normal(4, 3, 16)
    projected = SelfAttention(OPTIONS, projections((64, 32), (12, 32)))
    for call in [
        lambda: layer_with()(batch, q.reshape(*rows, 32), k, k),
        lambda: layer_with()(batch, q, k, k.reshape(*rows, 2, 8)),
        lambda: projected(batch, q.reshape(*rows, 32)),
    ]:
        with refused(r"must begin with the axes \[sequences, padded_tokens\] = \[4, 3\]"):
            call()


def test_unsound_calls_of_a_projected_layer():
    own, other = (projections((64, 12), (9, 32), scheme="w8a8-int8") for _ in range(2))
    layer, x = SelfAttention(OPTIONS, own, vision=other), normal(5, 12)
    part = AdapterPart(normal(1, 32), normal(9, 1))
    adapter, foreign = Adapter(own.output, part), Adapter(linear("cpu", normal(9, 32)), part)
    for arguments, message in [
        ({"x": x[:4]}, r"input must be \[..., 12\] with the batch's 5 rows"),
        ({"x": Q}, r"input must be \[..., 12\]"),
        ({"skip": True}, "only be skipped if x is like y"),
        ({"adapters": [(4, [adapter])]}, "must cover the 5 rows of x, got 4"),
        ({"adapters": [(6, []), (-1, [])]}, "must cover the 5 rows of x, got 6"),
        ({"adapters": [(5, [adapter, adapter])]}, "two adapters for one projection"),
        ({"adapters": [(5, [foreign])]}, "none of this layer's projections"),
        ({"adapters": [(5, 3)]}, "an Adapter, a list of them or None"),
        ({"adapters": [(5, [None])]}, "an adapter must be a Adapter"),
        ({"batch": 5}, "expected an AttentionBatch"),
    ]:
        with refused(message):
            layer(**{"batch": uncached(), "x": x, **arguments})
    with refused("with vision tokens x must be floats"):
        layer(uncached(vision=[0, 1, 1, 0, 0]), ops.quantize(x, own.inputs[0].input_quantizer))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention.rope_tables(Rope(8, sections=[1, 3]), [0, 1]), r"must be \[2, 2\]"),
        (lambda: attention.rope_tables(Rope(8), [0.5]), "must hold integers"),
        (lambda: attention.alibi_slopes(0), "there must be 1 to"),
        (lambda: attention.buckets_by_distance(2), "2 buckets or more"),
        (lambda: attention.build_mask(Mask(), -1), "must be from 0"),
        (lambda: attention.pack_mask(normal(3, 3)), "must hold integers or booleans"),
    ],
)
def test_unsound_requests_for_tables(call, message):
    with refused(message):
        call()
