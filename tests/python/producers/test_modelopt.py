"""Checkpoints that ModelOpt calibrates and exports, against its own decoders."""

import copy
import functools

import pytest
import torch
from modelopt.torch import quantization
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import pack_int4_in_uint8
from modelopt.torch.quantization import qtensor, tensor_quant

import oracles
import rounding
import samples


def extended(config, rules):
    return {**config, "quant_cfg": [*config["quant_cfg"], *rules]}


def rules_for(pattern, config):
    """A config's rules for all weights and inputs, narrowed to some modules."""
    general = ("*weight_quantizer", "*input_quantizer")
    return [
        {**rule, "quantizer_name": pattern + rule["quantizer_name"]}
        for rule in config["quant_cfg"]
        if rule["quantizer_name"] in general
    ]


CONFIGS = {
    "fp8": quantization.FP8_DEFAULT_CFG,
    "fp8-kv-scales": extended(quantization.FP8_DEFAULT_CFG, quantization.FP8_KV_CFG["quant_cfg"]),
    "fp8-per-channel-per-token": quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8-pb-wo": quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "w8a8-sq-per-channel": quantization.INT8_SMOOTHQUANT_CFG,
    "w8a16": quantization.INT8_WEIGHT_ONLY_CFG,
    "w4a16-awq": quantization.INT4_AWQ_CFG,
    "w4a8-awq": quantization.W4A8_AWQ_BETA_CFG,
    "nvfp4": quantization.NVFP4_DEFAULT_CFG,
    "w4a16-nvfp4": quantization.W4A16_NVFP4_CFG,
    "nvfp4-awq": quantization.NVFP4_AWQ_LITE_CFG,
    "w4a8-nvfp4-fp8": quantization.W4A8_NVFP4_FP8_CFG,
    "mxfp8": quantization.MXFP8_DEFAULT_CFG,
    "mxfp4": quantization.MXFP4_DEFAULT_CFG,
    "w4a16-mxfp4": quantization.MXFP4_MLP_WEIGHT_ONLY_CFG,
    "w4a8-mxfp4-fp8": quantization.W4A8_MXFP4_FP8_CFG,
    "mixed-precision": extended(
        quantization.FP8_DEFAULT_CFG,
        [
            *rules_for("*mlp", quantization.NVFP4_DEFAULT_CFG),
            {"quantizer_name": "*layers.1.self_attn*", "enable": False},
        ],
    ),
}


def decode_int4(packed, scales):
    """ModelOpt has only the packer, so the right values are those that it packs to these bytes."""
    nibbles = torch.stack([packed << 4, packed], dim=1).flatten(0, 1).view(torch.int8)
    group_size = packed.shape[1] // scales.shape[1]
    values = (nibbles >> 4) * scales.repeat_interleave(group_size, dim=1)
    assert torch.equal(pack_int4_in_uint8(values, scales, group_size), packed)
    return values


def decode(parts, shape):
    codes, scales = parts["weight"], parts["weight_scale"]
    blocks = {-1: shape.numel() // scales.numel()}
    if scales.dtype == torch.float8_e4m3fn:
        return qtensor.NVFP4QTensor(shape, torch.float32, codes).dequantize(
            scale=scales, double_scale=parts["weight_scale_2"], block_sizes=blocks
        )
    if scales.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
        return kind(shape, torch.float32, codes).dequantize(scale=scales, block_sizes=blocks)
    if codes.dtype == torch.uint8:
        return decode_int4(codes, scales)
    kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
    tensor = kind(shape, torch.float32, codes)
    if scales.ndim == 4:
        return tensor.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scales.reshape(-1, 1))


def round_blocks(x, block_size, amax, bits, _exponent_bits, _scale_bits, scale_exponent_bits, *_):
    """Stands in for ModelOpt's CUDA kernel, with its own tensor classes."""
    if bits == 8:
        codes, scales = qtensor.MXFP8QTensor.quantize(x)
        return codes.dequantize(scale=scales)
    if scale_exponent_bits == 8:
        # Its MXFP4 class is for weights, and sends ties toward zero. Activations have many ties.
        return torch.from_numpy(rounding.mx(x.float().numpy(), rounding.E2M1)).to(x.dtype)
    outer = amax.float().max() / (6 * 448)
    codes, scales, _ = qtensor.NVFP4QTensor.quantize(x, block_size, weights_scaling_factor_2=outer)
    return codes.dequantize(scale=scales, double_scale=outer, block_sizes={-1: block_size})


@pytest.fixture(autouse=True)
def _without_cuda(monkeypatch):
    monkeypatch.setattr(tensor_quant, "dynamic_block_quantize_op", round_blocks)


def round_input(x, quantizer, multipliers):
    """The quantizer applies the multipliers, but the dequantized weights hold them too."""
    return quantizer(x) / multipliers


@torch.no_grad()
def write(name, folder):
    source = samples.write_source(folder / "source", torch.bfloat16)
    model = oracles.load(source, torch.bfloat16)
    quantization.quantize(
        model, copy.deepcopy(CONFIGS[name]), lambda model: model(samples.CALIBRATION)
    )
    export_hf_checkpoint(model, export_dir=folder / "model")

    tensors = samples.stored_tensors(folder / "model")
    roundings = {}
    for path in samples.modules_with("weight_scale", tensors):
        module = model.get_submodule(path)
        parts = {
            key.removeprefix(f"{path}."): tensors[key]
            for key in tensors
            if key.startswith(f"{path}.")
        }
        values = decode(parts, torch.Size([module.out_features, module.in_features]))
        multipliers = parts.get("pre_quant_scale", 1)
        tensors[f"{path}.weight"] = values * multipliers
        if module.input_quantizer.is_enabled:
            roundings[path] = functools.partial(
                round_input, quantizer=module.input_quantizer, multipliers=multipliers
            )
    dequantized = samples.float_model(source, tensors)
    return samples.Sample(
        folder / "model",
        dequantized,
        fake_quantized=samples.with_rounded_inputs(dequantized, roundings) if roundings else None,
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_the_producer(name, tmp_path, command):
    samples.check(write(name, tmp_path), command)
