import functools
import shutil

import numpy as np
import pytest
import torch

import families
import narrowgauge
import oracles
from families import CONFIGS
from oracles import relative_error

# Longer than every window and original context, and than two pages of the cache.
TOKENS = oracles.random_tokens(131, vocabulary=211)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)

pytestmark = pytest.mark.filterwarnings("error:.*not used by this model")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def folder(name):
        return families.write(tmp_path_factory.mktemp(name), CONFIGS[name])

    return folder


def load(folder, device="cpu"):
    return narrowgauge.load(folder, device=device, dtype="float32")


def with_config(folder, tmp_path, settings):
    copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
    families.write_config(copy, settings)
    return copy


@pytest.mark.parametrize("device", ["cpu", "reference", CUDA])
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_hidden_states_match_transformers(family, name, device):
    oracle, model = families.load(family(name)), load(family(name), device)
    # The short text comes first, because transformers' dynamic rule keeps its longest table.
    for tokens in (TOKENS[:50], TOKENS):
        with torch.inference_mode():
            expected = oracle(torch.tensor([tokens]), output_hidden_states=True)
        assert relative_error(model.logits(tokens), expected.logits[0]) < 1e-5

    states = torch.from_numpy(model.hidden_states(TOKENS))
    decoder = oracle.get_decoder()
    final_norm = decoder.ln_f if name.startswith("gpt2") else decoder.norm
    for ours, theirs in zip(
        [*states[:-1], final_norm(states[-1])], expected.hidden_states, strict=True
    ):
        assert relative_error(ours, theirs[0]) < 1e-5


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", CONFIGS)
def test_bfloat16_is_as_accurate_as_in_transformers(family, name, device):
    exact = oracles.logits(families.load(family(name)), TOKENS)
    theirs = oracles.logits(families.load(family(name), torch.bfloat16), TOKENS)
    ours = narrowgauge.load(family(name), device=device, dtype="bfloat16").logits(TOKENS)
    assert relative_error(ours, exact) < 2 * relative_error(theirs, exact)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("name", [name for name in CONFIGS if "dynamic" not in name])
def test_cached_generation_equals_the_uncached_run(family, name, device):
    """It passes LongRoPE's original context."""
    model, text = load(family(name), device), TOKENS[:94]
    for token in model.generate(text, max_tokens=12):
        assert token == model.logits(text)[-1].argmax()
        text = [*text, token]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_dynamic_rule_keeps_cached_keys_as_transformers_does(family, device):
    prompt = torch.tensor([TOKENS[:94]])
    expected = families.load(family("llama-dynamic")).generate(prompt, max_new_tokens=60)
    generated = load(family("llama-dynamic"), device).generate(TOKENS[:94], max_tokens=60)
    assert generated == expected[0, 94:].tolist()


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_of_transformers_4_mean_the_same(family, name, tmp_path):
    old = with_config(family(name), tmp_path, CONFIGS[name])
    np.testing.assert_array_equal(load(old).logits(TOKENS), load(family(name)).logits(TOKENS))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama-dynamic", {"rope_scaling": None, "max_position_embeddings": 160}),
        ("llama-yarn", {"rope_scaling": None}),
        ("mistral", {"sliding_window": 25}),
        ("mistral-mixed", {"layer_types": None}),
        ("qwen2", {"max_window_layers": 2}),
        ("qwen3", {"use_sliding_window": False}),
        ("phi3", {"sliding_window": None}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("phi3-longrope", {"original_max_position_embeddings": 131}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 256}),
        ("gemma3", {"rope_local_base_freq": 3000.0}),
        ("gemma3", {"rope_scaling": None}),
        ("gemma3", {"sliding_window_pattern": 2}),
    ],
)
def test_each_setting_shows_in_these_models(family, name, change, tmp_path):
    changed = with_config(family(name), tmp_path, {**CONFIGS[name], **change})
    assert relative_error(load(changed).logits(TOKENS), load(family(name)).logits(TOKENS)) > 1e-3


def test_a_rule_added_to_a_new_config_keeps_its_base(family, tmp_path):
    settings = {**CONFIGS["llama-linear"], "rope_theta": None}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
    mixed = with_config(family("llama-linear"), tmp_path, settings)
    expected = load(family("llama-linear")).logits(TOKENS)
    np.testing.assert_array_equal(load(mixed).logits(TOKENS), expected)


def test_gemma_3_prefers_the_base_of_a_layer_type(family, tmp_path):
    ropes = {"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 70.0}}
    mixed = with_config(family("gemma3"), tmp_path, {**CONFIGS["gemma3"], "rope_parameters": ropes})
    expected = oracles.logits(families.load(mixed), TOKENS)
    assert relative_error(load(mixed).logits(TOKENS), expected) < 1e-5


def test_scaling_rules_extend_the_context(family):
    contexts = [load(family(name)).max_context for name in ("llama-dynamic", "qwen2-yarn")]
    assert contexts == [400, 160]


def test_gemma_3_under_the_names_that_it_has_in_memory(family, tmp_path):
    name = "gemma3-multimodal"
    renamed = families.write(tmp_path, CONFIGS[name], save_original_format=False)
    assert b"model.language_model.norm" in (renamed / "model.safetensors").read_bytes()
    np.testing.assert_array_equal(load(renamed).logits(TOKENS), load(family(name)).logits(TOKENS))


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8-fp8-tensor"])
def test_fused_modules_are_quantized_as_they_are_stored(family, scheme):
    oracle = families.load(family("phi3"))
    oracles.round_weights(oracles.block_projections(oracle), scheme)
    model = narrowgauge.load(family("phi3"), device="cpu", scheme=scheme, weight_only=True)
    assert relative_error(model.logits(TOKENS), oracles.logits(oracle, TOKENS)) < 1e-5


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3", "phi3-longrope", "gemma2", "gemma3-multimodal"])
def test_each_layer_agrees_with_the_reference(verify, family, name, dtype, device):
    flags = ["--device", device, "--dtype", dtype, "--scheme", "w4a16", "--tokens", len(TOKENS)]
    status, report, _ = verify(family(name), *flags)
    assert (status, len(report["layers"])) == (0, 8)


def _within(name, key, **change):
    return name, {key: {**CONFIGS[name][key], **change}}


@pytest.mark.parametrize(
    ("name", "change", "key"),
    [
        ("llama-linear", {"sliding_window": 24}, "sliding_window"),
        ("llama-linear", {"rope_theta": 1}, "rope_theta"),
        (*_within("llama-dynamic", "rope_scaling", alpha=2.0), "rope_scaling.alpha"),
        (*_within("qwen2-yarn", "rope_scaling", mrope_section=[2, 3, 3]), "rope_scaling.mrope_"),
        (*_within("phi3-longrope", "rope_scaling", long_mscale=1.1), "rope_scaling.long_mscale"),
        (*_within("phi3-longrope", "rope_scaling", long_factor=[1]), "rope_scaling.long_factor"),
        ("phi3", {"partial_rotary_factor": 0.22}, "partial_rotary_factor"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral-mixed", {"sliding_window": None}, r"layer_types\[1\]"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention"),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, r"layer_types\[0\]"),
        ("gemma2", {"sliding_window": None}, "sliding_window"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"original_max_position_embeddings": 20}, "original_max_position_embeddings"),
        ("gemma3", {"rope_parameters": {"rope_theta": 10.0}}, "rope_parameters.rope_theta"),
        (*_within("gemma3-multimodal", "text_config", is_causal=False), "text_config.is_causal"),
        ("gemma3-multimodal", {"text_config": None}, "text_config"),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused(family, name, change, key, tmp_path):
    changed = with_config(family(name), tmp_path, {**CONFIGS[name], **change})
    with pytest.raises(narrowgauge.CheckpointError, match=f'config.json: "{key}'):
        load(changed)
