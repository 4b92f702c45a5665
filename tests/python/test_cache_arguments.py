"""What a cache and a batch make of Python's values."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from narrowgauge import AttentionBatch, CacheLayer, InvalidArgument, KvCache

Sequence = AttentionBatch.Sequence


@pytest.fixture
def cache():
    cache = KvCache([CacheLayer(2, 8)], 100, sequences=2, page_tokens=16)
    AttentionBatch.appending(cache, [3])
    return cache


def test_a_cache_describes_itself():
    scales = {"key_scales": torch.tensor([1, 2], dtype=torch.bfloat16), "value_scales": 0.5}
    windowed = CacheLayer(1, 16, value_size=8, latent=True, window=20, sink_tokens=2)
    cache = KvCache([CacheLayer(2, 8, codes="fp8", **scales), windowed], 9000, dtype=torch.float16)
    assert cache.layers == (
        CacheLayer(2, 8, codes="fp8", key_scales=(1, 2), value_scales=(0.5,)),
        windowed,
    )
    assert (cache.device, cache.dtype, cache.sequences) == ("cpu", "float16", 1)
    assert cache.pages(0) == 141 > cache.pages(1)
    assert cache.nbytes == 64 * 32 * (cache.pages(0) + cache.pages(1)) + 2 * 256


def test_sequences_are_numbered_by_their_place_unless_they_say_otherwise(cache):
    batch = AttentionBatch.appending(cache, np.array([1, 4]), padded_tokens=5)
    assert (batch.sequences, batch.tokens, batch.rows) == (2, 5, 10)
    AttentionBatch.appending(cache, [Sequence(2, index=1, positions=torch.tensor([9, 9]))])
    cache.reorder(torch.tensor([1, 0]))
    cache.keep_path(0, 2, np.array([0, 3]))
    assert (cache.length(0), cache.length(1)) == (4, 4)


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (1.5, "tokens must be an integer"),
        (Sequence(200), "full"),
        (Sequence(1, index=2), "from 0 to 1, but is 2"),
        (Sequence(2, positions=[1, 2, 3, 4]), r"positions must be \[axes, 2\], but is \[1, 4\]"),
        (Sequence(2, positions=[[1, 2], [3]]), "positions must be an array of numbers"),
        (Sequence(1, positions=[2**32]), "an element of positions must be between"),
        (Sequence(1, key_mask=[]), r"key_mask must be \[keys\]"),
        (Sequence(2, mask=np.ones((5, 2), bool)), r"mask must be \[2, keys\]"),
        (Sequence(2, mask=np.ones((2, 2), bool)), "with 5 keys, mask must have 2 x 5"),
        (Sequence(1, mask=torch.zeros(1, 4)), "must hold integers or booleans"),
        (Sequence(1, mask=[[0, 0, -10000, 0]]), "between 0 and 1"),
        (Sequence(2, parents=[-1, 1]), "an earlier token or -1"),
        (Sequence(1, cached=3), "cached needs pages"),
        (Sequence(1, index=0, pages=[0]), "an index or pages"),
        (Sequence(1, pages=[0]), "holds no sequence of its own"),
    ],
)
def test_a_bad_sequence_leaves_the_cache_as_it_was(cache, sequence, message):
    with pytest.raises(InvalidArgument, match=message):
        AttentionBatch.appending(cache, [sequence, 1])
    assert (cache.length(0), cache.length(1)) == (3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KvCache(CacheLayer(1, 8), 10), "a list of CacheLayer"),
        (lambda: KvCache([CacheLayer(1, 8, codes="int4")], 10), "codes must be one of int8, fp8"),
        (lambda: KvCache([CacheLayer(1, 8, key_scales="1")], 10), "floating-point number"),
        (lambda: KvCache([CacheLayer(1, 8)], 2**70), "tokens must be between"),
        (lambda: AttentionBatch.appending(None, [1]), "expected a KvCache"),
        (lambda: AttentionBatch.uncached(5), "sequences must be a list"),
        (lambda: AttentionBatch([1]), "use AttentionBatch.appending"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()


def test_keep_path_says_that_shared_pages_need_room():
    cache = KvCache([CacheLayer(2, 8)], 16, sequences=2, page_tokens=16)
    AttentionBatch.appending(cache, [20])
    cache.fork(0, 1)
    with pytest.raises(InvalidArgument, match="shared pages that keep_path writes need 1 more"):
        cache.keep_path(0, 17, [0, 2])
    cache.release(1)
    cache.keep_path(0, 17, [0, 2])
    assert cache.length(0) == 19


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_impossible_cache_is_refused_before_it_takes_memory():
    program = """
from narrowgauge import CacheLayer, InvalidArgument, KvCache

def peak_kilobytes():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

before = peak_kilobytes()
try:
    KvCache([CacheLayer(4096, 256)], 2**30, page_tokens=16)
except InvalidArgument:
    print(peak_kilobytes() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 16 * 1024
