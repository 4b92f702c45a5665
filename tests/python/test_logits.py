import pytest
import torch
import transformers

import checkpoints
import narrowgauge
import oracles
from oracles import relative_error
from rounding import ACTIVATIONS

# More than two pages of the cache.
TOKENS = oracles.random_tokens(131, vocabulary=211)
TEXT = "The sky is blue because air scatters short wavelengths far more than long ones, by λ⁻⁴."


@pytest.mark.parametrize("name", [checkpoints.CHAT_MODEL, checkpoints.BASE_MODEL])
def test_real_models_match_transformers(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(TEXT)
    logits = narrowgauge.load(name, device="cpu", scheme="none").logits(TEXT)
    assert logits.dtype.name == "float32"
    assert relative_error(logits, oracles.logits(oracles.load(name), tokens)) < 1e-4


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("scheme", ["none", "w8a16", "w4a16"])
@pytest.mark.parametrize("name", checkpoints.TINY)
def test_unquantized_activations_match_transformers(tiny, name, scheme, device):
    oracle = oracles.load(tiny(name))
    oracles.round_weights(oracles.block_projections(oracle), scheme)
    logits = narrowgauge.load(tiny(name), device=device, scheme=scheme).logits(TOKENS)
    assert relative_error(logits, oracles.logits(oracle, TOKENS)) < 1e-5


@pytest.mark.parametrize("scheme", ACTIVATIONS)
@pytest.mark.parametrize("name", checkpoints.TINY)
def test_quantized_activations_match_transformers(tiny, name, scheme):
    oracle = oracles.load(tiny(name))
    oracles.round_weights(oracles.block_projections(oracle), scheme)
    unrounded = oracles.logits(oracle, TOKENS)
    oracles.round_inputs(oracles.block_projections(oracle), scheme)
    expected = oracles.logits(oracle, TOKENS)
    model = narrowgauge.load(tiny(name), device="cpu", scheme=scheme)

    # A last bit can tip a code, which then disturbs later tokens, and through a scale for the whole
    # tensor earlier ones too. A token on its own agrees closely.
    assert relative_error(model.logits(TOKENS[:1]), oracles.logits(oracle, TOKENS[:1])) < 1e-5
    assert relative_error(model.logits(TOKENS), expected) < relative_error(unrounded, expected)


def test_group_size_and_a_quantized_tied_head(tiny):
    oracle = oracles.load(tiny("llama-tied"))
    oracles.round_weights(oracles.block_projections(oracle), "w4a16", group_size=32)
    oracles.round_weights([oracle.lm_head], "w8a16")
    model = narrowgauge.load(
        tiny("llama-tied"),
        device="cpu",
        scheme="w4a16",
        group_size=32,
        head_scheme="w8a8-int8",
        weight_only=True,
    )
    assert relative_error(model.logits(TOKENS), oracles.logits(oracle, TOKENS)) < 1e-5


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_checkpoints(tmp_path, stored):
    checkpoints.write_random(tmp_path, checkpoints.TINY["llama"], stored, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    logits = narrowgauge.load(tmp_path, device="cpu").logits(TOKENS)
    assert relative_error(logits, oracles.logits(oracles.load(tmp_path), TOKENS)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_activations_are_as_accurate_as_in_transformers(tiny, dtype):
    exact = oracles.logits(oracles.load(tiny("llama")), TOKENS)
    theirs = oracles.logits(oracles.load(tiny("llama"), dtype), TOKENS)
    ours = narrowgauge.load(tiny("llama"), device="cpu", dtype=dtype).logits(TOKENS)
    assert 1e-5 < relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([211], "vocabulary"), ([-1], "vocabulary"), ([2**40], "token id"), ([1.5], "integer")],
)
def test_bad_tokens(tiny, tokens, message):
    with pytest.raises(narrowgauge.InvalidArgument, match=message):
        narrowgauge.load(tiny("llama"), device="cpu").logits(tokens)
