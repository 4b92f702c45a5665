"""Steps that would give a wrong result without a sign are refused, and the rest are right."""

import numpy as np
import pytest

from attending import DEVICES, Sequence, cache_for, in_chunks, on
from narrowgauge import Attention, AttentionBatch, InvalidArgument, KvCache
from narrowgauge.attention import Mask, Options, PairBias, Rope, Score
from oracles import normal, relative_error

WIDTH = 32
PLAIN = Attention(Options(2, 16))
QKV = normal(3, 40, WIDTH)


def step(cache, sequences, attention=PLAIN, layers=(0,)):
    batch = AttentionBatch.appending(cache, sequences)
    return [attention(batch, *QKV[:, : batch.rows], layer=layer) for layer in layers]


def never_stored(token, sequence, layer=0):
    message = f"layer {layer} of the cache never stored token {token} of sequence {sequence}"
    return pytest.raises(InvalidArgument, match=message)


def test_after_a_refused_call_a_sequence_must_be_cut_back_and_is_then_whole():
    bounded = Attention(Options(2, 16, score=Score(bias=PairBias(normal(2, 8, 8)))))
    cache, untouched = cache_for(bounded, 2), cache_for(bounded, 2)
    for each in (cache, untouched):
        step(each, [8, 2], bounded)
    with pytest.raises(InvalidArgument, match="outgrows the bias table"):
        step(cache, [1, 1], bounded)
    second = [Sequence(1, index=1)]
    with never_stored(2, 1):
        step(cache, second, bounded)
    cache.truncate(1, 2)
    np.testing.assert_array_equal(step(cache, second, bounded), step(untouched, second, bounded))


def test_a_layer_that_was_left_out_is_refused_and_the_others_go_on():
    cache = KvCache([PLAIN.cache_layer] * 2, 64)
    step(cache, [4], layers=[0, 1])
    step(cache, [2], layers=[0, 0])
    step(cache, [1], layers=[0])
    with never_stored(4, 0, layer=1):
        step(cache, [1], layers=[1])


def test_missing_tokens_follow_forks_and_kept_paths():
    cache = cache_for(PLAIN, 3)
    step(cache, [4, 4, 4])
    step(cache, [3], layers=[])
    cache.fork(0, 1)
    cache.reorder([2, 0, 1])
    step(cache, [1])
    cache.keep_path(1, 2, [1])
    step(cache, [0, 1])
    cache.keep_path(2, 2, [1, 3])
    with never_stored(3, 2):
        step(cache, [0, 0, 1])


def test_cross_attention_needs_the_encoders_keys_stored():
    cross = Attention(Options(2, 16, mask=Mask("cross")))
    cache = cache_for(cross)
    AttentionBatch.appending(cache, [5])
    with never_stored(0, 0):
        cross(AttentionBatch.reading(cache, [2]), QKV[0, :2])


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([Sequence(4, prefix_length=7)], "a prefix of 7 tokens must come in one step"),
        ([Sequence(4, pages=[0]), Sequence(4, pages=[0])], "write to page 0 twice"),
        ([Sequence(20, pages=[1, 1])], "write to page 1 twice"),
        (
            [Sequence(2, positions=np.ones((axes, 2), int)) for axes in (2, 3)],
            "agree in the axes of their positions, got 2 and 3",
        ),
    ],
)
def test_a_batch_that_cannot_be_right_is_refused(sequences, message):
    with pytest.raises(InvalidArgument, match=message):
        AttentionBatch.appending(cache_for(PLAIN, 2), sequences)


def test_a_tree_cannot_make_its_neighbour_causal():
    encoder = Attention(Options(2, 16, mask=Mask("all")))
    batch = AttentionBatch.uncached([4, Sequence(3, parents=[-1, 0, 0])])
    with pytest.raises(InvalidArgument, match="draft tree"):
        encoder(batch, *QKV[:, :7])


SHIFTING = Options(2, 16, rope=Rope(16), mask=Mask(window=3, sink_tokens=2, shifts_positions=True))


@pytest.mark.parametrize("device", DEVICES)
def test_a_tree_finds_its_sink_tokens_by_depth(device):
    layer, arrays = Attention(SHIFTING, device=device), on(device, QKV[:, :7])
    batch = AttentionBatch.appending(
        cache_for(layer), [Sequence(7, parents=[-1, -1, *range(1, 6)])]
    )
    assert relative_error(layer(batch, *arrays)[1:], in_chunks(layer, arrays[:, 1:], [6])) < 2e-5


def test_positions_are_shifted_only_as_long_as_angles_allow():
    layer = Attention(SHIFTING)
    cache = KvCache([layer.cache_layer], 2**30, batch_tokens=2**16)
    rows = np.zeros((2**16, WIDTH), np.float32)
    for _ in range(2**4):
        layer.store(AttentionBatch.appending(cache, [len(rows)]), rows, rows)
    with pytest.raises(InvalidArgument, match="up to 1048576 tokens"):
        step(cache, [1], layer)
