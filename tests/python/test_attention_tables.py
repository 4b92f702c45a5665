"""The tables behind attention's options."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.hunyuan_v1_dense import modeling_hunyuan_v1_dense as hunyuan
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor
from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VLRotaryEmbedding
from transformers.models.t5.modeling_t5 import T5Attention

from attending import seen
from narrowgauge import attention
from narrowgauge.attention import BlockSparsity, Mask, Rope
from oracles import normal

POSITIONS = np.random.default_rng(0).integers(0, 90, (3, 20))
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "head_dim": 16, "max_position_embeddings": 32}


def assert_same_tables(embedding, positions, tables):
    theirs = embedding(torch.zeros(1), torch.tensor(positions).unsqueeze(-2))
    for actual, [expected] in zip(tables, theirs, strict=True):
        np.testing.assert_allclose(actual, expected[:, :8], atol=2e-5)


@pytest.mark.parametrize(
    ("scaling", "rule"),
    [
        (None, {"rope_type": "default"}),
        (Rope.Dynamic(3, 32), {"rope_type": "dynamic", "factor": 3.0}),
        (
            Rope.Yarn(4, 8),
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
        ),
    ],
)
def test_rope_tables_match_transformers(scaling, rule):
    config = transformers.LlamaConfig(**SIZES, rope_parameters={"rope_theta": 50.0, **rule})
    tables = attention.rope_tables(Rope(16, base=50, scaling=scaling), POSITIONS[0])
    assert_same_tables(LlamaRotaryEmbedding(config), POSITIONS[0], tables)


def test_a_length_pins_the_rules_that_depend_on_it():
    pinned = attention.rope_tables(Rope(16, scaling=Rope.Dynamic(3, 32)), POSITIONS[0], length=32)
    np.testing.assert_array_equal(pinned, attention.rope_tables(Rope(16), POSITIONS[0]))


def test_dynamic_rope_with_alpha_is_a_larger_base():
    rule = {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 1.0, "alpha": 7.0}
    config = transformers.HunYuanDenseV1Config(**SIZES, rope_parameters=rule)
    positions = POSITIONS[0] % 32
    tables = attention.rope_tables(Rope(16, base=50 * 7 ** (16 / 14)), positions)
    assert_same_tables(hunyuan.HunYuanDenseV1RotaryEmbedding(config), positions, tables)


def test_sections_take_their_own_positions():
    rule = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLTextConfig(**SIZES, rope_parameters=rule)
    tables = attention.rope_tables(Rope(16, base=50, sections=[2, 3, 3]), POSITIONS)
    assert_same_tables(Qwen2VLRotaryEmbedding(config), POSITIONS, tables)


@pytest.mark.parametrize("heads", [1, 6, 8, 20])
def test_alibi_slopes_match_bloom_and_mpt(heads):
    bloom = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    np.testing.assert_allclose(attention.alibi_slopes(heads), bloom, rtol=1e-6)
    mpt = -build_mpt_alibi_tensor(heads, 2, alibi_bias_max=16)[:, 0, 0]
    np.testing.assert_allclose(attention.alibi_slopes(heads, 16), mpt, rtol=1e-6)


@pytest.mark.parametrize("two_sided", [False, True])
@pytest.mark.parametrize(("count", "reach"), [(32, 128), (12, 25), (320, 800)])
def test_buckets_match_t5(count, reach, two_sided):
    distances = torch.arange(-reach, reach + 1)
    expected = T5Attention._relative_position_bucket(distances, two_sided, count, reach)
    actual = attention.buckets_by_distance(count, reach, two_sided=two_sided)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "mask",
    [
        Mask(),
        Mask("all"),
        Mask("prefix"),
        Mask(window=9, sink_tokens=2),
        Mask(sparsity=BlockSparsity(block_tokens=16, local_blocks=1, stride=3, head_step=2)),
    ],
)
def test_masks_are_built_as_their_predicates_say(mask):
    prefix = 50 if mask.extent == "prefix" else 0
    actual = attention.build_mask(mask, 60, cached=20, prefix_length=prefix, head=1)
    np.testing.assert_array_equal(actual, seen(mask, 2, 80, 80, prefix)[1, 20:], strict=True)


@pytest.mark.parametrize(("tokens", "keys"), [(5, 1), (5, 32), (5, 70), (0, 4), (5, 0), (0, 0)])
def test_masks_are_packed_from_the_lowest_bit_up(tokens, keys):
    mask = normal(tokens, keys) > 0
    whole_words = np.pad(mask, [(0, 0), (0, -keys % 32)])
    expected = np.packbits(whole_words, axis=1, bitorder="little").view("<i4")
    np.testing.assert_array_equal(attention.pack_mask(mask), expected, strict=True)
