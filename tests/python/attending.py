"""Attention written out in float64, and ways to run the layers that are compared with it."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch

import narrowgauge
from narrowgauge import AttentionBatch, KvCache
from narrowgauge.attention import AlibiBias, PairBias, Rope
from oracles import as_float64

DEVICES = ["cpu", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
Sequence = AttentionBatch.Sequence


def on(device, array, dtype=torch.float32):
    """A torch without CUDA leaves it to the layer to copy."""
    place = "cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
    return torch.as_tensor(array).detach().to(place, dtype)


def linear(device, weight, bias=None, scheme="none"):
    return narrowgauge.Linear(narrowgauge.quantize(weight, scheme), bias, device=device)


def cache_for(layer, sequences=1, **options):
    options = {"page_tokens": 16, "batch_tokens": 512, **options}
    return KvCache([layer.cache_layer], 1024, sequences=sequences, device=layer.device, **options)


def in_chunks(layer, arrays, ends, describe=lambda rows: {}):
    """One sequence, in steps that end at these tokens. `describe` adds to each one's entry."""
    cache = cache_for(layer, dtype=arrays[0].dtype)
    outputs = []
    for rows in itertools.starmap(slice, itertools.pairwise([0, *ends])):
        sequence = Sequence(rows.stop - rows.start, **describe(rows))
        batch = AttentionBatch.appending(cache, [sequence])
        outputs.append(layer(batch, *(array[rows] for array in arrays)))
    return torch.cat(outputs)


def normalise(x, kind, epsilon, axes=-1):
    centred = x - x.mean(axes, keepdims=True) if kind == "layer" else x
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)


def _head_norm(x, norm, weight, bias):
    x = normalise(x, norm.kind, norm.epsilon, (1, 2) if norm.span == "all_heads" else 2)
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _rotate(x, rope, positions):
    """`[tokens, heads, size]`, without scaling."""
    if rope is None:
        return x
    if rope.pairing == "two_dimensional":
        half = Rope(rope.width // 2, base=rope.base)
        second = dataclasses.replace(half, first_channel=half.width)
        return _rotate(_rotate(x, half, positions[0]), second, positions[1])
    pairs = np.arange(rope.width // 2)
    first, second = (2 * pairs, 2 * pairs + 1)
    if rope.pairing == "halves":
        first, second = pairs, pairs + len(pairs)
    first, second = first + rope.first_channel, second + rope.first_channel
    turns = np.exp(1j * np.multiply.outer(positions, rope.base ** (-pairs / len(pairs))))
    turned = (x[..., first] + 1j * x[..., second]) * turns[:, None] * (rope.amplitude or 1)
    x = x.copy()
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def seen(mask, heads, queries, keys, prefix_length=0):
    """`[heads, queries, keys]`."""
    h, i, j = np.meshgrid(*map(np.arange, (heads, queries, keys)), indexing="ij")
    allowed = (j <= i) | (j < prefix_length) | (mask.extent in ("all", "cross"))
    if mask.window is not None:
        allowed &= (j < mask.sink_tokens) | (i - j < mask.window - mask.sink_tokens)
    if blocks := mask.sparsity:
        row, column = i // blocks.block_tokens, j // blocks.block_tokens
        strided = (column + h * blocks.head_step + 1) % blocks.stride == 0
        allowed &= (row - column < blocks.local_blocks) | strided
    return allowed


def _products(options, q, k, positions):
    """`[heads, queries, keys]`."""
    rope, window = options.rope, options.mask.window
    if not options.mask.shifts_positions:
        return np.einsum("ihd,jhd->hij", _rotate(q, rope, positions), _rotate(k, rope, positions))
    # As StreamingLLM has it: each query rotates all keys anew, for their rank in its window.
    rows = []
    for i, j in zip(range(len(q)), itertools.repeat(np.arange(len(k)))):
        ranks = np.where(j < options.mask.sink_tokens, j, j - max(0, i + 1 - window))
        query = _rotate(q[i : i + 1], rope, [min(i, window - 1)])
        rows.append(np.einsum("hd,jhd->hj", query[0], _rotate(k, rope, ranks)))
    return np.stack(rows, axis=1)


def _scores(score, products, size):
    i, j = np.meshgrid(*map(np.arange, products.shape[1:]), indexing="ij")
    scores = products * (score.scale or size**-0.5)
    if score.logn_length:
        scores *= np.maximum(1, np.log(i + 1) / np.log(score.logn_length))
    if score.softcap:
        scores = score.softcap * np.tanh(scores / score.softcap)
    if isinstance(score.bias, AlibiBias):
        scores += np.multiply.outer(as_float64(score.bias.slopes), j - i)
    elif isinstance(score.bias, PairBias):
        scores += score.bias.table[:, i, j]
    return scores


def formula(options, q, k, v=None, *, positions=None, prefix_length=0, mask=True):
    """The output `[tokens, heads x size]` and the log-sums of one whole sequence."""
    heads, shared = options.heads, options.key_value_heads or options.heads
    q, k = as_float64(q).reshape(len(q), heads, -1), as_float64(k).reshape(len(k), shared, -1)
    v = k if v is None else as_float64(v).reshape(len(k), shared, -1)
    if limit := options.clip:
        q = q.clip(-limit, limit)
        if options.mask.extent != "cross":
            k, v = k.clip(-limit, limit), v.clip(-limit, limit)
    if norm := options.norm:
        q = _head_norm(q, norm, norm.query_weight, norm.query_bias)
        k = _head_norm(k, norm, norm.key_weight, norm.key_bias)
    positions = np.arange(len(q)) if positions is None else positions
    if options.latent:
        v = _rotate(k, options.rope, positions)[..., : options.value_size]
    k, v = (each.repeat(heads // shared, axis=1) for each in (k, v))

    scores = _scores(options.score, _products(options, q, k, positions), options.head_size)
    allowed = seen(options.mask, heads, len(q), len(k), prefix_length) & mask
    weights = np.where(allowed, np.exp(scores), 0)
    sinks = 0 if options.score.sinks is None else np.exp(as_float64(options.score.sinks))
    sums = weights.sum(axis=2).T + sinks
    output = np.einsum("hij,jhd->ihd", weights, v) / np.where(sums > 0, sums, 1)[..., None]
    with np.errstate(divide="ignore"):
        return output.reshape(len(q), -1), np.log(sums)
