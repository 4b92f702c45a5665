"""`Attention` against the formula."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowgauge
from attending import DEVICES, Sequence, cache_for, formula, in_chunks, on
from narrowgauge import Attention, AttentionBatch, KvCache, Quantization, Quantizer, _core, ops
from narrowgauge.attention import (
    AlibiBias,
    BlockSparsity,
    Mask,
    Options,
    PairBias,
    QueryKeyNorm,
    Rope,
    Score,
    alibi_slopes,
    build_mask,
    pack_mask,
)
from oracles import as_float64, normal, relative_error

pytestmark = pytest.mark.parametrize("device", DEVICES)

HEADS, SHARED, SIZE, TOKENS = 6, 2, 32, 75
ENDS = [37, 38, 39, 70, TOKENS]
EXACT = 2e-5
ROPE = Rope(SIZE, base=100)
STREAMING = Mask(window=24, sink_tokens=3, shifts_positions=True)


def options_with(**changes):
    return Options(HEADS, SIZE, **{"key_value_heads": SHARED, **changes})


def norm_of(kind, span):
    def parameters(heads, seed):
        return 1.5 * normal(*([SIZE] if span == "head" else [heads, SIZE]), seed=seed)

    biases = {"query_bias": parameters(HEADS, 3) / 4, "key_bias": parameters(SHARED, 4) / 4}
    weights = parameters(HEADS, 1), parameters(SHARED, 2)
    return QueryKeyNorm(*weights, **biases, kind=kind, span=span, epsilon=0.3)


EVERYTHING = options_with(
    clip=3,
    norm=norm_of("rms", "head"),
    rope=Rope(16, base=100, amplitude=1.1),
    score=Score(
        scale=0.25,
        logn_length=8,
        softcap=9,
        bias=AlibiBias(alibi_slopes(HEADS)),
        sinks=4 + normal(HEADS),
    ),
    mask=Mask(window=30, sink_tokens=2),
)

OPTIONS = {
    "one_head": Options(1, SIZE),
    "odd_sizes": Options(3, 7, value_size=5, rope=Rope(4, first_channel=1)),
    "narrow_values": options_with(value_size=16),
    "latent": options_with(value_size=16, latent=True, rope=Rope(16, first_channel=16)),
    "adjacent": options_with(rope=Rope(12, pairing="adjacent", first_channel=6, amplitude=1.2)),
    "layer_norm_of_all_heads": options_with(norm=norm_of("layer", "all_heads")),
    "rms_norm_of_distinct_heads": options_with(norm=norm_of("rms", "distinct_heads")),
    "logn": options_with(score=Score(logn_length=5)),
    "pair_bias": options_with(score=Score(bias=PairBias(3 * normal(HEADS, 80, 80)))),
    "sink_tokens": options_with(rope=ROPE, mask=Mask(window=20, sink_tokens=4)),
    "streaming": options_with(rope=ROPE, mask=STREAMING),
    "streaming_many_sinks": options_with(
        rope=ROPE,
        score=Score(sinks=4 + normal(HEADS), logn_length=9),
        mask=Mask(window=38, sink_tokens=34, shifts_positions=True),
    ),
    "block_sparse": options_with(
        mask=Mask(sparsity=BlockSparsity(block_tokens=16, local_blocks=1, stride=3, head_step=1))
    ),
    "everything": EVERYTHING,
}
MIXTURES = ["everything", "streaming", "latent", "odd_sizes"]


def inputs(options, device, tokens=TOKENS, seed=0, dtype=torch.float32):
    """Scores are about 3 apart, so that the softmax is far from uniform."""
    shared, size = options.key_value_heads or options.heads, options.head_size
    arrays = [
        1.7 * normal(tokens, options.heads * size, seed=seed),
        1.7 * normal(tokens, shared * size, seed=seed + 1),
        1.7 * normal(tokens, shared * (options.value_size or size), seed=seed + 2),
    ]
    return [on(device, array, dtype) for array in arrays[: 2 if options.latent else 3]]


def is_hopper(device):
    return (
        device == "cuda" and _core.Hardware.of(_core.Device.named(device)).compute_capability == 90
    )


def packed(sequences):
    return [torch.cat(arrays) for arrays in zip(*sequences, strict=True)]


def padded(sequences, tokens):
    def pad(array):
        return torch.cat([array, array.new_full((tokens - len(array), array.shape[1]), torch.nan)])

    return [torch.stack([*map(pad, arrays)]) for arrays in zip(*sequences, strict=True)]


@pytest.mark.parametrize("name", OPTIONS)
def test_chunks_and_single_tokens_match_the_formula(device, name):
    options = OPTIONS[name]
    arrays = inputs(options, device)
    output = in_chunks(Attention(options, device=device), arrays, ENDS)
    assert relative_error(output, formula(options, *arrays)[0]) < EXACT


@pytest.mark.parametrize("name", OPTIONS)
def test_one_step_matches_the_formula_with_its_log_sums(device, name):
    options = OPTIONS[name]
    layer, arrays = Attention(options, device=device), inputs(options, device)
    before = [array.clone() for array in arrays]
    batch = AttentionBatch.appending(cache_for(layer), [TOKENS])
    results = layer(batch, *arrays, log_sums=True)
    for actual, expected in zip(results, formula(options, *arrays), strict=True):
        assert relative_error(actual, expected) < EXACT
    assert all(map(torch.equal, arrays, before))


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_lose_only_their_roundings(device, name, dtype):
    options = OPTIONS[name]
    arrays = inputs(options, device, dtype=dtype)
    output = in_chunks(Attention(options, device=device), arrays, ENDS)
    assert output.dtype == dtype
    # Queries and keys are rounded once more, which moves scores of about 3 by that much each.
    assert relative_error(output, formula(options, *arrays)[0]) < 3 * torch.finfo(dtype).eps


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("padding", [None, 50])
def test_neighbours_and_padding_change_nothing(device, name, padding):
    options, layer = OPTIONS[name], Attention(OPTIONS[name], device=device)
    steps = [{2: 40, 0: 17, 3: 5}, {3: 0, 1: 33, 0: 45, 2: 1}, {0: 1, 1: 1, 2: 1, 3: 1}]
    whole = [inputs(options, device, seed=10 * index) for index in range(4)]
    expected = [formula(options, *arrays) for arrays in whole]
    cache = cache_for(layer, sequences=4)
    for step in steps:
        rows = {i: slice(cache.length(i), cache.length(i) + tokens) for i, tokens in step.items()}
        entries = [Sequence(tokens, index=index) for index, tokens in step.items()]
        batch = AttentionBatch.appending(cache, entries, padded_tokens=padding)
        parts = [[array[rows[index]] for array in whole[index]] for index in step]
        results = layer(
            batch, *(padded(parts, padding) if padding else packed(parts)), log_sums=True
        )
        for kind, actual in enumerate(results):
            if padding:
                real = torch.arange(padding) < torch.tensor([*step.values()])[:, None]
                assert not actual.cpu()[~real].any()
                actual = actual.cpu()[real]
            wanted = np.concatenate([expected[index][kind][rows[index]] for index in step])
            assert relative_error(actual, wanted) < EXACT


def test_padding_alone_gives_zeros_and_no_rows_nothing(device):
    layer = Attention(EVERYTHING, device=device)
    for padding in (3, 0):
        batch = AttentionBatch.uncached([0], device=device, padded_tokens=padding)
        output = layer(batch, *inputs(EVERYTHING, device, padding))
        assert output.shape == (padding, HEADS * SIZE)
        assert not output.any()


@pytest.mark.parametrize("extent", ["causal", "all"])
def test_uncached_batches_match_the_formula(device, extent):
    options = dataclasses.replace(EVERYTHING, mask=Mask(extent))
    lengths = [65, 0, 1, 64]
    parts = [inputs(options, device, tokens, seed=tokens) for tokens in lengths]
    batch = AttentionBatch.uncached(lengths, device=device)
    output = Attention(options, device=device)(batch, *packed(parts))
    expected = [formula(options, *arrays)[0] for arrays in parts if len(arrays[0])]
    assert relative_error(output, np.concatenate(expected)) < EXACT


def test_the_order_of_pages_and_the_number_of_the_layer_change_nothing(device):
    options = options_with(rope=ROPE)
    layer, arrays = Attention(options, device=device), inputs(options, device)
    outputs = []
    for number, pages in enumerate([[0, 1, 2, 3, 4], [6, 2, 7, 0, 3]]):
        cache = KvCache([layer.cache_layer] * 2, 128, page_tokens=16, device=device)
        first = AttentionBatch.appending(cache, [Sequence(40, pages=pages)])
        layer.store(first, *(array[:40] for array in arrays[1:]), layer=number)
        rest = AttentionBatch.appending(cache, [Sequence(TOKENS - 40, pages=pages, cached=40)])
        outputs.append(layer(rest, *(array[40:] for array in arrays), layer=number))
    assert torch.equal(*outputs)
    assert relative_error(outputs[0], formula(options, *arrays)[0][40:]) < EXACT


def test_heads_may_have_an_axis_of_their_own_and_arrays_be_numpy(device):
    options = OPTIONS["narrow_values"]
    q, k, v = (array.cpu().numpy() for array in inputs(options, device))
    by_head = q.reshape(-1, HEADS, SIZE), k.reshape(-1, SHARED, SIZE), v.reshape(-1, SHARED, 16)
    batch = AttentionBatch.uncached([TOKENS], device=device)
    output, sums = Attention(options, device=device)(batch, *by_head, log_sums=True)
    assert (output.shape, sums.shape) == ((TOKENS, HEADS, 16), (TOKENS, HEADS))
    assert relative_error(output.reshape(TOKENS, -1), formula(options, q, k, v)[0]) < EXACT


def test_chatglm_has_a_prefix_and_two_positions(device):
    options = options_with(rope=Rope(SIZE, pairing="two_dimensional"), mask=Mask("prefix"))
    index, prefix = np.arange(TOKENS), ENDS[0] - 1
    positions = np.stack([np.where(index < prefix, index, 11), np.maximum(index - prefix + 1, 0)])
    arrays = inputs(options, device)

    def describe(rows):
        return {"positions": positions[:, rows], "prefix_length": prefix}

    output = in_chunks(Attention(options, device=device), arrays, ENDS, describe)
    expected, _ = formula(options, *arrays, positions=positions, prefix_length=prefix)
    assert relative_error(output, expected) < EXACT


@pytest.mark.parametrize("name", ["narrow_values", "streaming"])
@pytest.mark.parametrize("field", ["mask", "packed_mask"])
def test_masks_of_the_batch_add_to_that_of_the_layer(device, name, field):
    options = OPTIONS[name]
    mask, keys = normal(TOKENS, TOKENS, seed=5) > -0.3, normal(TOKENS, seed=6) > -0.8
    mask[50], keys[1] = False, False
    arrays = inputs(options, device)

    def describe(rows):
        part = mask[rows, : rows.stop]
        return {field: part if field == "mask" else pack_mask(part), "key_mask": keys[: rows.stop]}

    output = in_chunks(Attention(options, device=device), arrays, ENDS, describe)
    assert relative_error(output, formula(options, *arrays, mask=mask & keys)[0]) < EXACT
    assert not output[50].any()


def test_a_token_that_sees_no_key_has_a_log_sum_of_minus_infinity(device):
    options = options_with()
    batch = AttentionBatch.uncached([Sequence(2, key_mask=[0, 1])], device=device, padded_tokens=3)
    _, sums = Attention(options, device=device)(batch, *inputs(options, device, 3), log_sums=True)
    assert torch.isneginf(sums[0]).all()
    assert torch.isfinite(sums[1]).all()


@pytest.mark.parametrize("name", ["everything", "streaming", "pair_bias", "block_sparse"])
def test_each_path_of_a_tree_is_a_causal_sequence(device, name):
    options, cached = OPTIONS[name], 30
    rng = np.random.default_rng(0)
    parents = [int(rng.integers(max(-1, token - 6), token)) for token in range(TOKENS - cached)]
    layer, arrays = Attention(options, device=device), inputs(options, device)
    cache = cache_for(layer)
    layer(AttentionBatch.appending(cache, [cached]), *(array[:cached] for array in arrays))
    batch = AttentionBatch.appending(cache, [Sequence(len(parents), parents=parents)])
    output = layer(batch, *(array[cached:] for array in arrays))

    for leaf in set(range(len(parents))) - set(parents):
        path = [leaf]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        rows = [*range(cached), *(cached + token for token in path)]
        expected, _ = formula(options, *(array[rows] for array in arrays))
        assert relative_error(output[path], expected[cached:]) < EXACT


@pytest.mark.parametrize("codes", ["int8", "fp8"])
def test_a_quantized_cache_is_attention_over_what_its_codes_stand_for(device, codes):
    def rounded(array, scale):
        steps = as_float64(array) / scale
        if codes == "int8":
            return steps.round().clip(-128, 127) * scale
        return as_float64(steps.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)) * scale

    options = options_with()
    layer, (q, k, v) = Attention(options, device=device), inputs(options, device)
    stored = dataclasses.replace(
        layer.cache_layer, codes=codes, key_scales=1 / 16, value_scales=1 / 8
    )
    batch = AttentionBatch.appending(KvCache([stored], TOKENS, device=device), [TOKENS])
    expected, _ = formula(options, q, rounded(k, 1 / 16), rounded(v, 1 / 8))
    assert relative_error(layer(batch, q, k, v), expected) < EXACT


@pytest.mark.parametrize("codes", ["fp8", "int8"])
def test_fast_math_rounds_only_over_an_fp8_cache_on_hopper(device, codes):
    def attend(math):
        options = Options(4, 128, key_value_heads=2, math=math)
        layer = Attention(options, device=device)
        stored = dataclasses.replace(layer.cache_layer, codes=codes)
        cache = KvCache([stored], 200, dtype=torch.float16, device=device)
        arrays = inputs(options, device, tokens=200, dtype=torch.float16)
        return layer(AttentionBatch.appending(cache, [200]), *arrays)

    error = relative_error(attend("fast"), as_float64(attend("exact")))
    if codes == "fp8" and is_hopper(device):
        # A rounding to e4m3 is off by about 2^-5. That of a query moves scores of about 3.
        assert 2**-8 < error < 3 * 2**-5
    else:
        assert error == 0


def test_cross_attention_reads_what_was_stored_once(device):
    options = options_with(clip=1.5, norm=norm_of("rms", "head"), mask=Mask("cross"))
    layer = Attention(options, device=device)
    encoded = [inputs(options, device, tokens, seed=tokens)[1:] for tokens in (70, 9)]
    cache = cache_for(layer, sequences=2)
    layer.store(AttentionBatch.appending(cache, [70, 9], padded_tokens=70), *padded(encoded, 70))

    mask = normal(20, 9) > -0.5
    entries = [Sequence(20, index=1, mask=mask), Sequence(1, index=0), Sequence(3, index=0)]
    for seed in (1, 2):
        q = inputs(options, device, 24, seed)[0]
        output = layer(AttentionBatch.reading(cache, entries), q)
        expected = (
            formula(options, q[:20], *encoded[1], mask=mask),
            formula(options, q[20:], *encoded[0]),
        )
        assert relative_error(output, np.concatenate([part[0] for part in expected])) < EXACT


def test_fp8_output_is_scaled_and_saturates(device):
    options = options_with()
    layer, arrays = Attention(options, device=device), inputs(options, device)
    batch = AttentionBatch.uncached([TOKENS], device=device)
    to = Quantizer(Quantization("float8_e4m3fn", block=(0, 0)), scale=128.0, reciprocal=True)
    scaled = (as_float64(layer(batch, *arrays)) * 128).clip(-448, 448)
    assert scaled.max() == 448
    codes = layer(batch, *arrays, to=to).codes.float()
    assert np.array_equal(as_float64(codes), as_float64(scaled.astype(ml_dtypes.float8_e4m3fn)))


@pytest.mark.parametrize("scheme", ["w8a8-fp8", "nvfp4"])
def test_a_quantized_output_is_what_the_next_layer_would_make_of_floats(device, scheme):
    options = options_with()
    layer, arrays = Attention(options, device=device), inputs(options, device)
    batch = AttentionBatch.uncached([TOKENS], device=device)
    weight = narrowgauge.quantize(normal(40, HEADS * SIZE), scheme)
    projection = narrowgauge.Linear(weight, device=device)
    floats, codes = layer(batch, *arrays), layer(batch, *arrays, to=projection.input_quantizer)
    expected = ops.quantize(floats, projection.input_quantizer)
    assert torch.equal(ops.dequantize(codes), ops.dequantize(expected))
    assert relative_error(projection(codes), projection(floats)) < 1e-6


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("rows", [(12,), (4, 3), (2, 2, 3)])
def test_the_axes_of_padded_rows_may_be_merged_or_split(device, heads, rows):
    options, lengths, x = Options(heads, 16), [3, 1, 2, 3], normal(3, 4, 3, heads * 16)
    batch = AttentionBatch.uncached(lengths, device=device, padded_tokens=3)
    output = Attention(options, device=device)(batch, *x.reshape(3, *rows, heads, 16))
    for index, tokens in enumerate(lengths):
        expected, _ = formula(options, *x[:, index, :tokens])
        assert relative_error(output.reshape(4, 3, -1)[index, :tokens], expected) < EXACT


@pytest.mark.parametrize("cached", [0, 4])
def test_a_sequence_without_tokens_may_have_empty_masks(device, cached):
    options, x = Options(2, 16), normal(3, 5, 32)
    layer, mask = Attention(options, device=device), build_mask(Mask(), 0, cached=cached)
    for masks in [
        {"key_mask": np.ones(cached, bool)},
        {"mask": mask},
        {"packed_mask": pack_mask(mask)},
    ]:
        cache = cache_for(layer, sequences=2)
        layer(AttentionBatch.appending(cache, [cached]), *x[:, :cached])
        output = layer(AttentionBatch.appending(cache, [Sequence(0, **masks), 5]), *x)
        assert relative_error(output, formula(options, *x)[0]) < EXACT


@pytest.mark.parametrize(
    ("shape", "padding", "sums_shape"),
    [
        ((6, 16), None, (6, 1)),
        ((6, 1, 16), None, (6, 1)),
        ((6, 1, 16), 1, (6, 1, 1)),
        ((6, 1, 1, 16), 1, (6, 1, 1)),
    ],
)
def test_one_head_may_have_an_axis_of_its_own(device, shape, padding, sums_shape):
    q, k, v = normal(3, *shape)
    batch = AttentionBatch.uncached([1] * 6, device=device, padded_tokens=padding)
    output, sums = Attention(Options(1, 16), device=device)(batch, q, k, v, log_sums=True)
    assert (output.shape, sums.shape) == (shape, sums_shape)
    assert relative_error(sums.ravel(), (as_float64(q) * k).sum(-1).ravel() / 4) < EXACT


@pytest.mark.parametrize("kind", [np.array, torch.tensor, np.ndarray.tolist])
def test_parameters_may_be_float64_or_lists(device, kind):
    def options_of(convert):
        values = as_float64(normal(4, 16))
        return [
            Options(2, 16, score=Score(bias=AlibiBias(convert(alibi_slopes(2) / np.sqrt(16))))),
            Options(2, 16, score=Score(bias=PairBias(convert(np.resize(values, (2, 5, 5)))))),
            Options(2, 16, score=Score(sinks=convert(values[0, :2]))),
            Options(2, 16, norm=QueryKeyNorm(convert(values[0]), key_bias=convert(values[1]))),
        ]

    x, batch = normal(3, 5, 32), AttentionBatch.uncached([5], device=device)
    for given, plain in zip(options_of(kind), options_of(np.array), strict=True):
        output = Attention(given, device=device)(batch, *x)
        assert relative_error(output, formula(plain, *x)[0]) < EXACT
