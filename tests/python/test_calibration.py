"""What `quantize` measures in each family, and what its methods make of that."""

import functools

import numpy as np
import pytest
import torch

import checkpoints
import families
import mixture_families
import quantizing
from oracles import relative_error
from quantizing import DEVICES, MODELS, SAMPLES, calibration, logits, quantize, tensors_in

pytestmark = pytest.mark.parametrize("device", DEVICES)

E4M3_MAX = 448


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def folder(name, every_expert=False):
        return quantizing.write_model(tmp_path_factory.mktemp(name), name, every_expert)

    return folder


def load(folder, name):
    return (mixture_families if name in quantizing.MIXTURES else families).load(folder)


def largest_inputs(peer):
    """Of each module, according to transformers."""
    largest = {}

    def note(name, _, inputs):
        if inputs and isinstance(inputs[0], torch.Tensor):
            largest[name] = inputs[0].abs().max().item()

    for name, module in peer.named_modules():
        module.register_forward_pre_hook(functools.partial(note, name))
    with torch.inference_mode():
        peer(torch.tensor(SAMPLES))
    return largest


@pytest.mark.parametrize("name", MODELS)
def test_smoothing_keeps_the_function(model, tmp_path, name, device):
    source = model(name, every_expert=True)
    flags = ("--method", "smoothquant", "--smoothing-strength", 1, *calibration(source))
    quantize(source, tmp_path, "--scheme", "w8a16", "--head-scheme", "w8a16", *flags, device=device)

    expected = logits(source)
    rounded = relative_error(logits(source, scheme="w8a16", head_scheme="w8a16"), expected)
    assert relative_error(logits(tmp_path), expected) < 2 * rounded
    before, after = tensors_in(source), tensors_in(tmp_path)
    norms = [key for key in before if key.endswith(("input_layernorm.weight", "ln_1.weight"))]
    assert norms
    assert all(relative_error(after[key], before[key]) > 0.3 for key in norms)


@pytest.mark.parametrize("name", MODELS)
def test_calibrated_methods_beat_plain_rounding(model, tmp_path, name, device):
    source = model(name, every_expert=True)
    expected = logits(source)

    def error(label, *flags):
        quantize(source, tmp_path / label, "--scheme", "w4a16", *flags, device=device)
        return relative_error(logits(tmp_path / label), expected)

    plain = error("plain", "--no-clip")
    assert error("gptq", "--method", "gptq", *calibration(source)) < 0.8 * plain
    assert error("awq", "--method", "awq", *calibration(source)) < plain


@pytest.mark.parametrize(
    ("name", "skipped", "modules"),
    [
        ("llama-biases", "mlp", ["self_attn.q_proj", "self_attn.v_proj", "self_attn.o_proj"]),
        ("llama-biases", "self_attn", ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]),
        ("gemma3", "self_attn", ["mlp.up_proj", "mlp.down_proj"]),
        ("phi3", "mlp", ["self_attn.qkv_proj", "self_attn.o_proj"]),
        ("gpt2", "mlp", ["attn.c_attn", "attn.c_proj"]),
        ("gpt2", "attn", ["mlp.c_fc", "mlp.c_proj"]),
        (
            "moe-deepseek-v3",
            "mlp",
            ["self_attn.q_a_proj", "self_attn.q_b_proj", "self_attn.o_proj"],
        ),
        ("moe-deepseek-v2-lite", "mlp", ["self_attn.q_proj", "self_attn.kv_a_proj_with_mqa"]),
        ("moe-qwen2", "self_attn", ["mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"]),
    ],
)
def test_static_scales_cover_what_transformers_sees(
    model, tmp_path, name, skipped, modules, device
):
    source = model(name)
    flags = ("--method", "rtn", "--static-activations", "--skip", skipped, *calibration(source))
    quantize(source, tmp_path, "--scheme", "w8a8-fp8", *flags, device=device)

    written, largest = tensors_in(tmp_path), largest_inputs(load(source, name))
    block = "transformer.h.0." if name == "gpt2" else "model.layers.0."
    for module in modules:
        scale = written[f"{block}{module}.input_scale"].item()
        assert scale == pytest.approx(largest[block + module] / E4M3_MAX, rel=1e-4), module


def test_a_block_is_calibrated_on_the_quantized_blocks_before_it(model, tmp_path, device):
    source = model("llama")
    flags = ("--override", "layers.1=w8a8-fp8", "--static-activations", *calibration(source))
    quantize(source, tmp_path / "4", "--scheme", "w4a16", *flags, device=device)
    quantizing.dequantize(tmp_path / "4", tmp_path / "plain")

    module = "model.layers.1.self_attn.q_proj"
    largest = E4M3_MAX * tensors_in(tmp_path / "4")[f"{module}.input_scale"].item()
    assert largest == pytest.approx(largest_inputs(families.load(tmp_path / "plain"))[module], 1e-4)
    assert largest != pytest.approx(largest_inputs(families.load(source))[module], 1e-4)


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "gpt2", "moe-qwen3"])
def test_cache_scales_cover_the_keys_as_they_are_cached(model, tmp_path, name, device):
    source = model(name)
    flags = ("--method", "rtn", "--kv-cache", "fp8", *calibration(source))
    quantize(source, tmp_path, "--scheme", "w8a16", *flags, device=device)

    with torch.inference_mode():
        cached = load(source, name)(torch.tensor(SAMPLES), use_cache=True).past_key_values.layers[0]
    attention = "transformer.h.0.attn" if name == "gpt2" else "model.layers.0.self_attn"
    written = tensors_in(tmp_path)
    for scale, values in (("k_scale", cached.keys), ("v_scale", cached.values)):
        expected = values.abs().max().item() / E4M3_MAX
        assert written[f"{attention}.{scale}"].item() == pytest.approx(expected, rel=1e-4)


def test_static_scales_follow_the_smoothing(model, tmp_path, device):
    source = model("llama-biases")
    flags = ("--method", "smoothquant", "--static-activations", "--kv-cache", "int8")
    output, plain = tmp_path / "8", tmp_path / "plain"
    quantize(source, output, "--scheme", "w8a8-int8", *flags, *calibration(source), device=device)
    quantizing.dequantize(output, plain)

    peer, written = families.load(plain), tensors_in(output)
    with torch.inference_mode():
        values = peer(torch.tensor(SAMPLES), use_cache=True).past_key_values.layers[0].values
    attention = "model.layers.0.self_attn"
    # The peer's weights are rounded to 8 bits, and those that were observed are not.
    assert 127 * written[f"{attention}.v_scale"].item() == pytest.approx(
        values.abs().max().item(), 0.03
    )
    seen = largest_inputs(peer)
    for module in (f"{attention}.q_proj", f"{attention}.o_proj"):
        largest = 127 * written[f"{module}.input_scale"].item()
        assert largest == pytest.approx(seen[module], rel=0.03)


@pytest.mark.parametrize("scheme", ["w4a16", "nvfp4"])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_experts_that_no_token_reaches_are_named(tmp_path, scheme, method, device):
    source = quantizing.write_model(tmp_path / "source", "moe-qwen3")
    quantizing.add_text(source, [[5]])
    flags = ("--method", method, "--skip", "self_attn", *calibration(source))
    report = quantize(source, tmp_path / "out", "--scheme", scheme, *flags, device=device)

    with torch.inference_mode():
        peer = mixture_families.load(source)
        scores = peer(torch.tensor([[5]]), output_router_logits=True).router_logits[0]
    idle = sorted(set(range(7)) - set(scores.topk(3).indices.flatten().tolist()))
    assert report["unreached_experts"][:4] == [f"model.layers.0.mlp.experts.{e}" for e in idle]
    assert len(report["unreached_experts"]) == 3 * 4
    assert "never reached model.layers.0.mlp.experts." in report["warnings"][-1]
    expected = logits(source)
    plain = relative_error(logits(source, scheme=scheme, weight_only=True), expected)
    assert relative_error(logits(tmp_path / "out", weight_only=True), expected) < 1.2 * plain


@pytest.mark.parametrize("method", ["gptq", "awq", "smoothquant"])
def test_one_repeated_token_and_dead_channels_give_a_sound_result(tmp_path, method, device):
    source = quantizing.add_text(quantizing.write_model(tmp_path / "in", "llama"), [[7] * 20])
    dead = torch.tensor([3, 50])
    for name in ("input_layernorm", "mlp.up_proj"):
        tensor = f"model.layers.0.{name}.weight"
        checkpoints.change_tensor(source, tensor, lambda values: values.index_fill(0, dead, 0))
    checkpoints.change_tensor(source, "model.layers.1.self_attn.v_proj.weight", torch.zeros_like)
    flags = ("--method", method, *calibration(source))
    quantize(source, tmp_path / "out", "--scheme", "w8a16", *flags, device=device)

    expected = logits(source)
    plain = relative_error(logits(source, scheme="w8a16"), expected)
    assert relative_error(logits(tmp_path / "out"), expected) < 4 * plain


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "moe-deepseek-v3", "moe-gpt-oss"])
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_activations_may_have_16_bits(model, tmp_path, name, method, device):
    source = model(name, every_expert=True)
    flags = (
        "--scheme",
        "w8a8-fp8",
        "--static-activations",
        "--method",
        method,
        *calibration(source),
    )
    quantize(source, tmp_path / "16", *flags, "--dtype", "bfloat16", device=device)
    quantize(source, tmp_path / "32", *flags, device=device)

    expected = logits(source)
    narrow, wide = (relative_error(logits(tmp_path / bits), expected) for bits in ("16", "32"))
    assert narrow < 1.2 * wide


def test_a_norm_of_few_bits_takes_the_scales_exactly(tmp_path, device):
    source = families.write(tmp_path / "in", families.CONFIGS["gemma2"], dtype=torch.bfloat16)
    flags = ("--method", "smoothquant", *calibration(quantizing.add_text(source)))
    quantize(source, tmp_path / "out", "--scheme", "w8a16", *flags, device=device)

    expected = logits(source)
    plain = relative_error(logits(source, scheme="w8a16"), expected)
    assert relative_error(logits(tmp_path / "out"), expected) < 1.5 * plain
    assert tensors_in(tmp_path / "out")["model.norm.weight"].dtype == torch.bfloat16


def test_a_router_makes_up_for_its_smoothed_norm(model, tmp_path, device):
    source = model("moe-qwen2")
    flags = ("--method", "smoothquant", *calibration(source))
    quantize(source, tmp_path, "--scheme", "w8a8-int8", *flags, device=device)

    def with_norm(tensors, module):
        norm = tensors["model.layers.0.post_attention_layernorm.weight"]
        return tensors[f"model.layers.0.mlp.{module}.weight"] * norm

    before, after = tensors_in(source), tensors_in(tmp_path)
    for module in ("gate", "shared_expert_gate"):
        np.testing.assert_allclose(with_norm(after, module), with_norm(before, module), rtol=1e-6)
