"""DeepSeek's attention in both of its forms, against transformers."""

import dataclasses

import numpy as np
import pytest
import torch

import narrowgauge
from attending import DEVICES, Sequence, cache_for, in_chunks, linear, on
from modules import attention_in, model_of, traced
from narrowgauge import AttentionBatch, InvalidArgument, KvCache, LatentAttention
from narrowgauge.attention import Compression, LatentWeights, Mask, Rope, Score, split_key_value_up
from oracles import as_float64, normal, relative_error

HEADS, HIDDEN, RANK, OWN, SHARED, VALUE, TOKENS = 3, 96, 64, 24, 8, 16, 45
EXACT = 2e-5
X = torch.from_numpy(normal(TOKENS, HIDDEN))
YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 40.0,
    "original_max_position_embeddings": 16,
    "mscale": 0.7,
    "mscale_all_dim": 1.3,
}
# The first is expanded alone, the second absorbed but for one token, and the third mixes them.
CHUNKINGS = [[TOKENS], [1, TOKENS], [21, 22, 23, TOKENS]]

on_every_device = pytest.mark.parametrize("device", DEVICES)


def deepseek(kind="deepseek_v3", **settings):
    sizes = {
        "vocab_size": 8,
        "hidden_size": HIDDEN,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "first_k_dense_replace": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "q_lora_rank": 40,
        "kv_lora_rank": RANK,
        "qk_nope_head_dim": OWN,
        "qk_rope_head_dim": SHARED,
        "v_head_dim": VALUE,
        "max_position_embeddings": 640,
        "rope_parameters": dict(YARN),
    }
    return model_of(kind, **{**sizes, **settings})


def weights_of(module, device, scheme="none"):
    def product(part):
        return linear(device, part.weight, part.bias)

    compressed = module.q_lora_rank is not None
    return LatentWeights(
        query_compression=(
            Compression(product(module.q_a_proj), module.q_a_layernorm.weight)
            if compressed
            else None
        ),
        query=product(module.q_b_proj if compressed else module.q_proj),
        key_value_compression=Compression(
            product(module.kv_a_proj_with_mqa), module.kv_a_layernorm.weight
        ),
        key_value_up=narrowgauge.quantize(module.kv_b_proj.weight, scheme),
        output=product(module.o_proj),
    )


def layer_of(module, device, scheme="none", pairing="adjacent", **options):
    yarn = Rope.Yarn(YARN["factor"], YARN["original_max_position_embeddings"])
    gain = yarn.gain(YARN["mscale_all_dim"])
    rope = Rope(
        module.qk_rope_head_dim,
        base=YARN["rope_theta"],
        scaling=yarn,
        amplitude=yarn.gain(YARN["mscale"]) / gain,
        pairing=pairing,
    )
    score = Score(scale=gain**2 / module.qk_head_dim**0.5)
    weights = weights_of(module, device, scheme)
    return LatentAttention(HEADS, weights, rope=rope, score=score, **options)


def expect_match(model, layer):
    x, expected = traced(model, attention_in(model), X[None])
    for ends in CHUNKINGS:
        assert relative_error(in_chunks(layer, [on(layer.device, x[0])], ends), expected[0]) < EXACT


@on_every_device
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("deepseek_v2", {}),
        ("deepseek_v2", {"q_lora_rank": None}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"attention_bias": True}),
        ("deepseek_v3", {"v_head_dim": 40}),
        ("deepseek_v3", {"kv_lora_rank": 21, "qk_nope_head_dim": 7, "v_head_dim": 5}),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}),
    ],
)
def test_both_forms_match_transformers(device, kind, settings):
    model = deepseek(kind, **settings)
    expect_match(model, layer_of(attention_in(model), device))


@on_every_device
def test_shared_channels_may_be_paired_by_halves(device):
    model = deepseek(rope_interleave=False)
    expect_match(model, layer_of(attention_in(model), device, pairing="halves"))


@on_every_device
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8-fp8"])
def test_a_quantized_expansion_is_decoded_and_leaves_activations_alone(device, scheme):
    model = deepseek()
    module = attention_in(model)
    layer = layer_of(module, device, scheme, dtype="float32" if device == "cuda" else None)
    decoded = narrowgauge.quantize(module.kv_b_proj.weight, scheme).dequantize()
    module.kv_b_proj.weight.copy_(torch.from_numpy(decoded))
    expect_match(model, layer)


@on_every_device
def test_the_usual_scale_is_that_of_a_whole_head(device):
    model = deepseek(rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    rope = Rope(SHARED, base=300, pairing="adjacent")
    expect_match(model, LatentAttention(HEADS, weights_of(attention_in(model), device), rope=rope))


@on_every_device
def test_neighbours_and_padding_change_nothing(device):
    layer, x = layer_of(attention_in(deepseek()), device), on(device, X)
    alone = [in_chunks(layer, [rows], [len(rows)]) for rows in (x[:30], x[30:])]

    uncached = layer(AttentionBatch.uncached([30, 0, 15], device=device), x)
    assert relative_error(uncached, torch.cat(alone)) < EXACT

    cache = cache_for(layer, sequences=2)
    layer(AttentionBatch.appending(cache, [29]), x[:29])
    rows = torch.stack([torch.cat([x[29:30], x[:14]]), x[30:]])
    mixed = layer(AttentionBatch.appending(cache, [1, 15], padded_tokens=15), rows)
    assert relative_error(mixed[0, 0], alone[0][-1]) < EXACT
    assert relative_error(mixed[1], alone[1]) < EXACT


@on_every_device
@pytest.mark.parametrize("shifts", [False, True])
def test_the_forms_agree_under_a_window_a_cap_and_sinks(device, shifts):
    weights = weights_of(attention_in(deepseek()), device)
    mask = Mask(window=19, sink_tokens=2, shifts_positions=shifts)
    score = Score(softcap=3, sinks=normal(HEADS))
    layer = LatentAttention(HEADS, weights, rope=Rope(SHARED), score=score, mask=mask)
    whole, *chunked = (in_chunks(layer, [on(device, X)], ends) for ends in CHUNKINGS)
    assert max(relative_error(output, whole) for output in chunked) < EXACT


@on_every_device
def test_a_draft_tree_gives_each_path(device):
    layer, x = layer_of(attention_in(deepseek()), device), on(device, X)
    cache = cache_for(layer)
    layer(AttentionBatch.appending(cache, [20]), x[:20])
    tree = layer(AttentionBatch.appending(cache, [Sequence(4, parents=[-1, 0, 0, 2])]), x[20:24])
    path = in_chunks(layer, [x[[*range(21), 22, 23]]], [23])
    assert relative_error(tree[[0, 2, 3]], path[20:]) < EXACT


@on_every_device
@pytest.mark.parametrize("codes", ["int8", "fp8"])
def test_a_prompt_reads_a_quantized_cache_as_its_chunks_do(device, codes):
    layer, x = layer_of(attention_in(deepseek()), device), on(device, X)

    def run(first):
        held = dataclasses.replace(layer.cache_layer, codes=codes)
        cache = KvCache([held], 64, device=device)
        parts = (x[:first], x[first:])
        return torch.cat([layer(AttentionBatch.appending(cache, [len(p)]), p) for p in parts])

    exact = in_chunks(layer, [x], [TOKENS])
    assert relative_error(run(TOKENS), run(1)) < relative_error(run(TOKENS), exact) / 10


@on_every_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_err_no_more_than_twice_as_much_as_transformers(device, dtype):
    model = deepseek().to(dtype)
    module = attention_in(model)
    layer = layer_of(module, device)
    x, theirs = traced(model, module, X[None].to(dtype))

    def with_that_input(_, args, kwargs):
        return args, {**kwargs, "hidden_states": x.float()}

    with module.register_forward_pre_hook(with_that_input, with_kwargs=True):
        _, expected = traced(model.float(), module, X[None])
    for ends in CHUNKINGS:
        ours = in_chunks(layer, [on(device, x[0], dtype)], ends)
        assert relative_error(ours, expected[0]) < 2 * relative_error(theirs, expected)


def test_the_cache_holds_only_the_latent_vector_and_the_shared_channels():
    held = layer_of(attention_in(deepseek()), "cpu").cache_layer
    assert (held.key_value_heads, held.key_size, held.latent) == (1, RANK + SHARED, True)


def test_the_split_gives_each_head_its_rows_with_the_input_multipliers():
    plain = narrowgauge.quantize(normal(HEADS * (OWN + VALUE), RANK), "w8a16")
    multipliers = normal(RANK, seed=2)
    weight = narrowgauge.QuantizedWeight(
        plain.scheme, **plain.parts(), input_multipliers=multipliers
    )
    keys, values = split_key_value_up(weight, HEADS, OWN)
    expected = (plain.dequantize() * multipliers).reshape(HEADS, OWN + VALUE, RANK)
    np.testing.assert_array_equal(as_float64(keys), expected[:, :OWN])
    np.testing.assert_array_equal(as_float64(values), expected[:, OWN:])


def of_shape(outputs, inputs):
    return linear("cpu", normal(outputs, inputs))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"heads": 5}, "the heads must divide"),
        ({}, {"heads": 0}, "the heads must divide"),
        ({}, {"rope": Rope(10)}, "does not fit the 8 shared ones"),
        ({}, {"rope": Rope(4, first_channel=-2)}, "does not fit the 8 shared ones"),
        ({}, {"mask": Mask("cross")}, "cannot be `cross`"),
        ({}, {"epsilon": -1}, "epsilon"),
        ({"query": of_shape(96, 41)}, {}, "compressed to 40 features"),
        ({"query_compression": None}, {}, "must come from one input"),
        ({"output": of_shape(96, 47)}, {}, "must take 48 features"),
        ({"key_value_up": narrowgauge.quantize(normal(72, 64), "none")}, {}, "and a value"),
        ({"key_value_up": narrowgauge.quantize(normal(120, 72), "none")}, {}, "shared channels"),
        ({"key_value_compression": Compression(of_shape(72, 96), normal(72))}, {}, r"\[64\]"),
    ],
)
def test_weights_and_options_that_do_not_fit_are_refused(changes, options, message):
    weights = dataclasses.replace(weights_of(attention_in(deepseek()), "cpu"), **changes)
    with pytest.raises(InvalidArgument, match=message):
        LatentAttention(**{"heads": HEADS, "weights": weights, **options})


def test_a_call_that_does_not_fit_is_refused():
    layer = layer_of(attention_in(deepseek()), "cpu")
    with pytest.raises(InvalidArgument, match=r"x must be \[\.\.\., 96\] with the batch's 7 rows"):
        layer(AttentionBatch.uncached([7]), X)
    with pytest.raises(InvalidArgument, match=r"padded_tokens\] = \[2, 3\], got \[3, 2, 96\]"):
        layer(AttentionBatch.uncached([3, 2], padded_tokens=3), X[:6].reshape(3, 2, HIDDEN))
    other = KvCache([narrowgauge.CacheLayer(HEADS, OWN + SHARED)], 64)
    with pytest.raises(InvalidArgument, match="cache"):
        layer(AttentionBatch.appending(other, [TOKENS]), X)
