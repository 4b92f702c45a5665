"""What happens to a cache between steps, as an attention layer then finds it."""

import dataclasses

import numpy as np
import pytest

import narrowgauge
from narrowgauge import AttentionBatch, InvalidArgument, KvCache
from narrowgauge.attention import Mask, Options, Rope
from oracles import normal, relative_error

Sequence = AttentionBatch.Sequence
HEADS, KEY_VALUE_HEADS, SIZE = 4, 2, 16
QUERIES, KEYS = HEADS * SIZE, KEY_VALUE_HEADS * SIZE


class Stack:
    """A full layer and a windowed one, side by side. A token is its query, key and value."""

    def __init__(self, codes, device):
        self.device = device
        options = Options(HEADS, SIZE, key_value_heads=KEY_VALUE_HEADS, rope=Rope(SIZE))
        windowed = dataclasses.replace(options, mask=Mask(window=20, sink_tokens=3))
        self.layers = [narrowgauge.Attention(each, device=device) for each in (options, windowed)]
        self.needs = [dataclasses.replace(layer.cache_layer, codes=codes) for layer in self.layers]

    def cache(self, tokens, **options):
        return KvCache(self.needs, tokens, page_tokens=16, device=self.device, **options)

    def step(self, cache, sequences, tokens):
        batch = AttentionBatch.appending(cache, sequences)
        parts = np.split(tokens, [QUERIES, QUERIES + KEYS], axis=1)
        outputs = [layer(batch, *parts, layer=n) for n, layer in enumerate(self.layers)]
        return np.concatenate(outputs, axis=1)

    def last_alone(self, text):
        """On a cache in which nothing is shared, moved or freed."""
        return self.step(self.cache(len(text), contiguous=True), [len(text)], text)[-1]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[None, "int8", "fp8"])
def stack(request, device):
    return Stack(request.param, device)


def tokens_of(count, seed):
    return 2 * normal(count, QUERIES + 2 * KEYS, seed=seed)


@pytest.mark.parametrize("contiguous", [False, True])
def test_reordered_beams_equal_a_physical_gather(stack, contiguous):
    cache = stack.cache(300, sequences=3, contiguous=contiguous, batch_tokens=30, rewind_tokens=0)
    texts = tokens_of(30, seed=0)[None]
    stack.step(cache, [30], texts[0])
    choices = np.random.default_rng(0)
    for step in range(1, 40):
        parents = choices.integers(len(texts), size=3)
        cache.reorder(parents)
        latest = tokens_of(3, seed=step)
        texts = np.concatenate([texts[parents], latest[:, None]], axis=1)
        outputs = stack.step(cache, [1, 1, 1], latest)
        assert relative_error(outputs, [stack.last_alone(text) for text in texts]) < 1e-5


def test_a_kept_draft_path_equals_plain_decoding(stack):
    cache = stack.cache(300, sequences=2, batch_tokens=30, rewind_tokens=0)
    text = tokens_of(13, seed=0)
    stack.step(cache, [13], text)
    parents = [-1, 0, 0, 1, 2, 2, 4, 5, 7]
    for step, path in enumerate([[0, 2, 5, 7, 8], [0, 1, 3], [0], [0, 2, 4, 6]] * 4, start=1):
        tree = tokens_of(len(parents), seed=step)
        outputs = stack.step(cache, [Sequence(len(parents), parents=parents)], tree)
        # The twin shares the tree's pages, and must not notice that the other's tokens move.
        cache.fork(0, 1)
        cache.keep_path(0, len(text), path)
        cache.truncate(1, len(text) + 2)
        texts = [np.concatenate([text, tree[kept]]) for kept in (path, [0, 1])]
        assert relative_error(outputs[path[-1]], stack.last_alone(texts[0])) < 1e-5

        latest = tokens_of(2, seed=100 + step)
        texts = [np.vstack([each, token]) for each, token in zip(texts, latest, strict=True)]
        expected = [stack.last_alone(each) for each in texts]
        assert relative_error(stack.step(cache, [1, 1], latest), expected) < 1e-5
        text = texts[0]


def test_a_full_cache_leaves_every_sequence_intact(stack):
    cache = stack.cache(80, sequences=2)
    texts = [tokens_of(48, seed=0), tokens_of(49, seed=1)]
    stack.step(cache, [47, 48], np.concatenate([text[:-1] for text in texts]))
    latest = np.stack([text[-1] for text in texts])
    with pytest.raises(InvalidArgument, match="it is full"):
        stack.step(cache, [1, 1], latest)

    assert relative_error(stack.step(cache, [1], latest[:1])[0], stack.last_alone(texts[0])) < 1e-5
    cache.release(0)
    output = stack.step(cache, [0, 1], latest[1:])[0]
    assert relative_error(output, stack.last_alone(texts[1])) < 1e-5


def test_the_callers_pages_may_be_in_any_order_and_shared(stack):
    del stack.layers[1], stack.needs[1]
    cache = stack.cache(7 * 16)
    prefix, ends = tokens_of(32, seed=0), [tokens_of(20, seed=1), tokens_of(3, seed=2)]
    stack.step(cache, [Sequence(32, pages=[5, 1])], prefix)
    sequences = [
        Sequence(20, cached=32, pages=[5, 1, 6, 0]),
        Sequence(3, cached=32, pages=[5, 1, 2]),
    ]
    outputs = stack.step(cache, sequences, np.concatenate(ends))[[19, 22]]
    expected = [stack.last_alone(np.concatenate([prefix, end])) for end in ends]
    assert relative_error(outputs, expected) < 1e-5
