"""What `SelfAttention` and `CrossAttention` add to their parts."""

import numpy as np
import pytest
import torch

from attending import DEVICES, Sequence, cache_for, formula, in_chunks, linear, normalise, on
from narrowgauge import (
    Adapter,
    AdapterPart,
    Attention,
    AttentionBatch,
    CrossAttention,
    InvalidArgument,
    SelfAttention,
    ops,
)
from narrowgauge.attention import InnerNorm, Limits, Mask, Options, Projections, Rope
from oracles import SCHEMES, as_float64, normal, relative_error

pytestmark = pytest.mark.parametrize("device", DEVICES)

HIDDEN, WIDTH, SHARED_WIDTH, TOKENS = 160, 128, 64, 41
FUSED = WIDTH + 2 * SHARED_WIDTH
SPLITS = [WIDTH, WIDTH + SHARED_WIDTH]
OPTIONS = Options(4, 32, key_value_heads=2, rope=Rope(32))
X = normal(TOKENS, HIDDEN)
EXACT = 2e-5


class Weights:
    def __init__(self, seed=1):
        self.qkv = normal(FUSED, HIDDEN, seed=seed) * 1.7 / HIDDEN**0.5
        self.output = normal(HIDDEN, WIDTH, seed=seed + 1)
        self.qkv_bias, self.output_bias = (
            normal(FUSED, seed=seed + 2),
            normal(HIDDEN, seed=seed + 3),
        )

    def projections(self, device, splits=(), scheme="none"):
        parts = zip(np.split(self.qkv, splits), np.split(self.qkv_bias, splits), strict=True)
        inputs = [linear(device, weight, bias, scheme) for weight, bias in parts]
        return Projections(inputs, linear(device, self.output, self.output_bias, scheme))

    def project(self, x):
        return as_float64(x) @ self.qkv.T + self.qkv_bias

    def finish(self, attended):
        return attended @ self.output.T + self.output_bias


def attend(projected, options=OPTIONS, **batch):
    return formula(options, *np.split(projected, SPLITS, axis=1), **batch)[0]


def low_rank(outputs, inputs, seed, first_output=0):
    """A part, and the change that it makes to rows."""
    a, b = normal(4, inputs, seed=seed) / inputs**0.5, normal(outputs, 4, seed=seed + 1)
    return AdapterPart(a, b, first_output=first_output), lambda x: as_float64(x) @ a.T @ b.T


@pytest.mark.parametrize("splits", [[], [WIDTH], SPLITS, [5, 200]])
def test_input_projections_may_be_split_anywhere(device, splits):
    weights = Weights()
    layer = SelfAttention(OPTIONS, weights.projections(device, splits))
    output = in_chunks(layer, [on(device, X)], [30, 31, TOKENS])
    assert relative_error(output, weights.finish(attend(weights.project(X)))) < EXACT


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_what_the_parts_do(device, scheme):
    projections = Weights().projections(device, [WIDTH], scheme)
    x, batch = on(device, X, torch.bfloat16), AttentionBatch.uncached([30, 11], device=device)
    q, kv = (projection(x) for projection in projections.inputs)
    attended = Attention(OPTIONS, device=device)(batch, q, *kv.chunk(2, dim=1))
    layer = SelfAttention(OPTIONS, projections)
    assert torch.equal(layer(batch, x), projections.output(attended))

    if quantizer := projections.inputs[0].input_quantizer:
        codes = ops.quantize(x, quantizer)
        q, kv = (projection(codes, x.dtype) for projection in projections.inputs)
        attended = Attention(OPTIONS, device=device)(batch, q, *kv.chunk(2, dim=1))
        assert torch.equal(layer(batch, codes, x.dtype), projections.output(attended))


def test_the_inner_norm_may_be_a_layer_norm(device):
    weights, weight, bias = Weights(), normal(WIDTH, seed=7), normal(WIDTH, seed=8)
    norm = InnerNorm(weight, bias, kind="layer", epsilon=0.2)
    layer = SelfAttention(OPTIONS, weights.projections(device), inner_norm=norm)
    expected = weights.finish(normalise(attend(weights.project(X)), "layer", 0.2) * weight + bias)
    assert relative_error(in_chunks(layer, [on(device, X)], [TOKENS]), expected) < EXACT


def test_a_latent_layer_projects_no_values(device):
    options = Options(4, 32, key_value_heads=2, value_size=24, latent=True)
    qk, output = Weights().qkv[: SPLITS[1]], normal(HIDDEN, 4 * 24)
    layer = SelfAttention(options, Projections([linear(device, qk)], linear(device, output)))
    expected = formula(options, *np.split(as_float64(X) @ qk.T, [WIDTH], axis=1))[0] @ output.T
    assert relative_error(in_chunks(layer, [on(device, X)], [40, TOKENS]), expected) < EXACT


def test_runs_mask_an_adapter_token_by_token(device):
    weights = Weights()
    projections = weights.projections(device)
    values, change_values = low_rank(SHARED_WIDTH, HIDDEN, seed=10, first_output=SPLITS[1])
    output, change_output = low_rank(HIDDEN, WIDTH, seed=20)
    of_values, of_output = Adapter(*projections.inputs, values), Adapter(projections.output, output)
    runs = [(7, [of_output]), (20, [of_values, of_output]), (TOKENS - 27, [of_output])]

    projected = weights.project(X)
    projected[7:27, SPLITS[1] :] += change_values(X[7:27])
    expected = weights.finish(attend(projected)) + change_output(attend(projected))
    batch = AttentionBatch.uncached([TOKENS], device=device)
    actual = SelfAttention(OPTIONS, projections)(batch, on(device, X), adapters=runs)
    assert relative_error(actual, expected) < EXACT


def test_adapters_are_given_as_to_a_linear(device):
    weights = Weights()
    projections = weights.projections(device)
    part, change = low_rank(HIDDEN, WIDTH, seed=20)
    layer, adapter = SelfAttention(OPTIONS, projections), Adapter(projections.output, part)
    batch, attended = AttentionBatch.uncached([TOKENS], device=device), attend(weights.project(X))
    for adapters, rows in [(adapter, TOKENS), ([(7, adapter), (TOKENS - 7, None)], 7)]:
        expected = weights.finish(attended)
        expected[:rows] += change(attended[:rows])
        assert relative_error(layer(batch, on(device, X), adapters=adapters), expected) < EXACT


def test_cogvlm_picks_projections_for_each_token(device):
    language, vision = Weights(1), Weights(11)
    is_vision = np.isin(np.arange(TOKENS), [*range(2, 19), 25, 30, 32])
    positions = np.cumsum(~is_vision)
    layer = SelfAttention(
        OPTIONS, language.projections(device), vision=vision.projections(device, SPLITS)
    )

    def describe(rows):
        return {"vision": is_vision[rows], "positions": positions[rows]}

    # The steps have both kinds of token, only vision, both, and only language.
    output = in_chunks(layer, [on(device, X)], [5, 12, 35, TOKENS], describe)
    projected = np.where(is_vision[:, None], vision.project(X), language.project(X))
    attended = attend(projected, positions=positions)
    expected = np.where(is_vision[:, None], vision.finish(attended), language.finish(attended))
    assert relative_error(output, expected) < EXACT


def test_vision_goes_with_padding_neighbours_and_adapters(device):
    language, vision = Weights(1), Weights(11)
    seeing = vision.projections(device)
    layer = SelfAttention(OPTIONS, language.projections(device), vision=seeing)
    part, change = low_rank(FUSED, HIDDEN, seed=30)
    x, lengths = X[:39].reshape(3, 13, HIDDEN), [9, 13, 11]
    flags = [normal(9) > 0, None, normal(11, seed=1) > 0]
    entries = [Sequence(n, vision=each) for n, each in zip(lengths, flags, strict=True)]
    batch = AttentionBatch.uncached(entries, device=device, padded_tokens=13)
    runs = [(13, []), (26, [Adapter(*seeing.inputs, part)])]
    output = layer(batch, on(device, x), adapters=runs)

    for index, tokens in enumerate(lengths):
        rows, is_vision = (
            x[index, :tokens],
            np.reshape(flags[index] if index != 1 else False, (-1, 1)),
        )
        adapted = vision.project(rows) + (change(rows) if index > 0 else 0)
        attended = attend(np.where(is_vision, adapted, language.project(rows)))
        expected = np.where(is_vision, vision.finish(attended), language.finish(attended))
        assert relative_error(output[index, :tokens], expected) < EXACT


def test_a_skipped_layer_returns_its_input_and_caches_nothing(device):
    layer = SelfAttention(OPTIONS, Weights().projections(device))
    x, cache = on(device, X), cache_for(layer)
    expected = in_chunks(layer, [x], [40, TOKENS])[40:]
    batch = AttentionBatch.appending(cache, [40])
    layer(batch, x[:40])
    assert torch.equal(layer(batch, -x[:40], skip=True), -x[:40])
    assert torch.equal(layer(AttentionBatch.appending(cache, [1]), x[40:]), expected)


def test_a_skipped_layer_may_only_be_skipped_again(device):
    layer = SelfAttention(OPTIONS, Weights().projections(device))
    x, cache = on(device, X[:3]), cache_for(layer)
    for _ in range(2):
        assert torch.equal(layer(AttentionBatch.appending(cache, [3]), x, skip=True), x)
    with pytest.raises(InvalidArgument, match="never stored token 0 of sequence 0"):
        layer(AttentionBatch.appending(cache, [3]), x)


def test_an_encoder_may_have_another_width_and_bring_its_output_quantized(device):
    options = Options(4, 32, key_value_heads=2, mask=Mask("cross"))
    weights = Weights()
    kv = linear(device, normal(2 * SHARED_WIDTH, 96) / 6, scheme="w8a8-int8")
    projections = Projections(
        [linear(device, weights.qkv[:WIDTH]), kv], weights.projections(device).output
    )
    layer = CrossAttention(options, projections)
    cache = cache_for(layer)
    encoded = ops.quantize(on(device, normal(23, 96, seed=5)), kv.input_quantizer)
    layer.store(AttentionBatch.appending(cache, [23]), encoded)

    batch, x = AttentionBatch.reading(cache, [TOKENS]), on(device, X)
    attended, _ = formula(options, X @ weights.qkv[:WIDTH].T, *kv(encoded).chunk(2, dim=1))
    assert relative_error(layer(batch, x), weights.finish(attended)) < EXACT
    assert torch.equal(layer(batch, x, skip=True), x)


def test_preparing_changes_no_result(device):
    layer = SelfAttention(OPTIONS, Weights().projections(device))
    x, cache = on(device, X[:8]), cache_for(layer)
    before = in_chunks(layer, [x], [8])
    layer.prepare(Limits(8, x.dtype, keys=100, cache=cache))
    assert torch.equal(layer(AttentionBatch.appending(cache, [8]), x), before)
