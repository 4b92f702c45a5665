"""Checkpoints that compressed-tensors writes, against what it reads back from them."""

import compressed_tensors
import numpy as np
import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import mixture_families
import narrowgauge
import oracles
import rounding
import samples
from linear_experts import load_with_linear_experts

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
INT8_CHANNEL = {"num_bits": 8, "strategy": "channel"}
INT8_TENSOR = {"num_bits": 8, "strategy": "tensor"}
FP8_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor"}
FP8_CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
ASYMMETRIC = {"symmetric": False}
PER_TOKEN = {"strategy": "token", "dynamic": True}


def preset(name, **config):
    return {"config_groups": {name: ["Linear"]}, **config}


def custom(weights, inputs=None, **config):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"config_groups": {"group_0": group}, **config}


CONFIGS = {
    "w4a16": preset("W4A16"),
    "w4a16-asymmetric": preset("W4A16_ASYM"),
    "w4a16-channel-asymmetric": custom({"num_bits": 4, "strategy": "channel", **ASYMMETRIC}),
    "w4a16-static-act-order": custom({**INT4, "actorder": "weight"}),
    "w4a16-with-head": preset("W4A16", ignore=[]),
    "w2a16": custom({**INT4, "num_bits": 2}),
    "w3a16-asymmetric": custom({**INT4, "num_bits": 3, **ASYMMETRIC}),
    "w6a16": custom({**INT4, "num_bits": 6}),
    "w8a16": preset("W8A16"),
    "w8a16-channel-asymmetric": custom({**INT8_CHANNEL, **ASYMMETRIC}),
    "w8a8": preset("W8A8"),
    "w8a8-asymmetric": custom(INT8_CHANNEL, {"num_bits": 8, **PER_TOKEN, **ASYMMETRIC}),
    "w8a8-static": custom(INT8_TENSOR, INT8_TENSOR),
    "w8a8-static-asymmetric": custom(INT8_CHANNEL, {**INT8_TENSOR, **ASYMMETRIC}),
    "w4a8": preset("W4A8"),
    "w4a8-fp8": preset("W4AFP8"),
    "fp8": preset("FP8"),
    "fp8-dynamic": preset("FP8_DYNAMIC"),
    "fp8-dynamic-tensor": custom(FP8_TENSOR, {**FP8_TENSOR, "dynamic": True}),
    "fp8-block": preset("FP8_BLOCK"),
    "fp8-weights": custom(FP8_CHANNEL),
    "fp8-kv-scales": preset("FP8", kv_cache_scheme=FP8_TENSOR),
    "nvfp4": preset("NVFP4"),
    "nvfp4a16": preset("NVFP4A16"),
    "mxfp4": preset("MXFP4"),
    "mxfp4a16": preset("MXFP4A16"),
    "mxfp8": preset("MXFP8"),
    "mxfp8a16": preset("MXFP8A16"),
    "mixed-precision": {
        "config_groups": {
            "FP8_DYNAMIC": ["re:.*self_attn.[qko]_proj"],
            "W8A16": ["re:.*self_attn.v_proj", "model.layers.0.mlp.gate_proj"],
            "W4A16_ASYM": ["re:.*up_proj"],
            "NVFP4A16": ["re:.*down_proj"],
        },
        "ignore": ["lm_head", "re:model.layers.1.self_attn.k_"],
    },
}

# This version still writes a group for each input, and starts each word on a whole code.
if compressed_tensors.__version__.startswith("0.14."):
    CONFIGS = {
        "w4a16-act-order": custom({**INT4, "actorder": "group"}),
        "w4a16-act-order-asymmetric": custom({**INT4, "actorder": "group", **ASYMMETRIC}),
        **{name: CONFIGS[name] for name in ("w3a16-asymmetric", "w6a16", "fp8-kv-scales")},
    }


def blocks_of(values, arguments):
    """The values that share a scale lie along the last axis."""
    rows, columns = values.shape
    if arguments.strategy == "tensor":
        return values.reshape(1, -1)
    if arguments.strategy == "channel":
        return values.reshape(rows, 1, columns)
    height, width = arguments.block_structure or (1, arguments.group_size)
    padded = torch.nn.functional.pad(values, (0, 0, 0, -rows % height))
    return padded.reshape(-1, height, columns // width, width).transpose(1, 2).flatten(2)


def observe(module, role, values, arguments):
    """Sets scales from the extremes, as LLM Compressor's observers do."""
    global_scale = getattr(module, f"{role}_global_scale", None)
    if global_scale is not None:
        global_scale.data = generate_gparam(values.min(), values.max())
    if not arguments.dynamic:
        extremes = blocks_of(values.flatten(0, -2), arguments).aminmax(dim=-1)
        scale, zero_point = calculate_qparams(*extremes, arguments, global_scale)
        getattr(module, f"{role}_scale").data.copy_(scale)
        if hasattr(module, f"{role}_zero_point"):
            getattr(module, f"{role}_zero_point").data.copy_(zero_point)


def calibrate(model, config):
    seen = {}
    hooks = [
        module.register_forward_hook(lambda module, x, y: seen.update({module: (x[0], y)}))
        for module in model.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    model(samples.CALIBRATION)
    for hook in hooks:
        hook.remove()

    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        scheme = getattr(module, "quantization_scheme", None)
        if hasattr(module, "k_scale"):
            observe(module, "k", seen[module.k_proj][1], scheme.input_activations)
            observe(module, "v", seen[module.v_proj][1], scheme.input_activations)
        elif scheme is not None:
            observe(module, "weight", in_group_order(module), scheme.weights)
            if scheme.input_activations is not None:
                observe(module, "input", seen[module][0], scheme.input_activations)


def in_group_order(module):
    if not hasattr(module, "weight_g_idx"):
        return module.weight
    order = torch.randperm(module.in_features)
    module.weight_g_idx.data.copy_(order.argsort() // module.quantization_scheme.weights.group_size)
    return module.weight[:, order]


def nvfp4_values(model):
    """Its own decompression rounds these to bfloat16, so they take its two steps in float32."""
    values = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_global_scale"):
            shape = (module.out_features, module.in_features)
            codes = compressed_tensors.unpack_fp4_from_uint8(module.weight_packed, *shape)
            values[name] = quantization.dequantize(
                codes,
                module.weight_scale.float(),
                args=module.quantization_scheme.weights,
                global_scale=module.weight_global_scale,
            )
    return values


def fake_quantized(model, dequantized, config):
    inputs = [group.input_activations for group in config.config_groups.values()]
    if not any(inputs):
        return None
    # It divides a token's largest magnitude by 127.5. The engines that run its files use 127.
    if all(each and each.type == "int" and each.dynamic and each.symmetric for each in inputs):
        return samples.with_rounded_blocks(dequantized, rounding.ACTIVATIONS["w8a8-int8"])
    for layer in model.model.layers:
        layer.self_attn.quantization_enabled = False  # Our cache is not rounded.
    return model


def write(name, folder, dtype=torch.bfloat16):
    return compress(samples.write_source(folder / "source", dtype), CONFIGS[name], dtype)


@torch.no_grad()
def compress(source, settings, dtype, load=oracles.load):
    folder = source.parent
    model = load(source, dtype)
    config = quantization.QuantizationConfig(**{"ignore": ["lm_head"], **settings})
    calibrate(model, config)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "model", save_original_format=False)
    compressor.update_config(folder / "model")

    # It computes in the type of the scales.
    model.float()
    unrounded = nvfp4_values(model)
    compressor.decompress_model(model)
    for path, values in unrounded.items():
        weight = model.get_submodule(path).weight
        assert torch.equal(values.to(weight.dtype), weight)
        weight.data = values
    model.float()
    dequantized = samples.float_model(source, model.state_dict(), load)
    return samples.Sample(
        folder / "model",
        dequantized,
        fake_quantized=fake_quantized(model, dequantized, config),
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_the_producer(name, tmp_path, command):
    samples.check(write(name, tmp_path), command)


ASYMMETRIC_INT4 = custom({**INT4, "group_size": 32, **ASYMMETRIC})
# We never round what enters `kv_b_proj`, as it is folded into the queries and the results.
EXACT_INPUTS = ["lm_head", "re:.*kv_b_proj", "re:.*shared_expert_gate"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", preset("FP8")),
        ("qwen2", preset("FP8_DYNAMIC", ignore=EXACT_INPUTS)),
        ("qwen3", preset("NVFP4")),
        ("deepseek-v2", ASYMMETRIC_INT4),
        ("deepseek-v3", preset("FP8", ignore=EXACT_INPUTS)),
        ("gpt-oss", preset("MXFP4A16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mixtures_of_experts_match_the_producer(name, settings, tmp_path, command):
    source = mixture_families.write(tmp_path / "source", mixture_families.CONFIGS[name])
    sample = compress(source, settings, torch.bfloat16, load_with_linear_experts)
    if name == "gpt-oss":
        sample.load_plain = load_with_linear_experts
    samples.check(sample, command)


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("w4a16", {**INT4, "group_size": 128}),
        ("w8a8-int8", INT8_CHANNEL),
        ("w8a8-fp8", FP8_CHANNEL),
    ],
)
def test_on_float32_and_with_our_scales_it_rounds_to_our_codes(scheme, settings):
    """In a model's own 16-bit type, its codes may differ by one."""
    source = oracles.normal(48, 256)
    parts = narrowgauge.quantize(source, scheme).parts()
    scales = torch.from_numpy(parts["scales"].astype(np.float32))
    arguments = quantization.QuantizationArgs(**settings)
    codes = quantize(torch.from_numpy(source), scales, None, arguments)
    np.testing.assert_array_equal(parts["codes"].astype(np.float32), codes.float().numpy())
