"""The formats that transformers itself writes or reads, as far as its code runs on a CPU.

It rounds activations only in GPU kernels, so their arithmetic is written out here.
"""

from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.fbgemm_fp8 import FbgemmFp8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import checkpoints
import oracles
import samples
from rounding import ACTIVATIONS, E4M3, amax, static

# It leaves a matrix alone unless that divides into whole blocks.
WHOLE_BLOCKS = {"num_attention_heads": 8, "head_dim": 64}
GPT_OSS = {
    **samples.LLAMA,
    "model_type": "gpt_oss",
    "intermediate_size": 96,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
QWEN3_MOE = {
    **samples.LLAMA,
    **WHOLE_BLOCKS,
    "model_type": "qwen3_moe",
    "moe_intermediate_size": 384,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}


def under_powers_of_two(x):
    return static(x, E4M3, np.exp2(np.ceil(np.log2(amax(x, 128) / 448))))


def read_back(folder, config_class):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config_class(dequantize=True)
    ).state_dict()


@pytest.mark.parametrize(
    ("settings", "rounding"),
    [
        ({}, ACTIVATIONS["w8a8-fp8-block"]),
        ({"scale_fmt": "ue8m0"}, under_powers_of_two),
        ({"weight_block_size": None}, ACTIVATIONS["w8a8-fp8"]),
        (
            {"modules_to_not_convert": ["lm_head", "model.layers.1.mlp.down_proj"]},
            ACTIVATIONS["w8a8-fp8-block"],
        ),
    ],
    ids=["block", "block-ue8m0", "tensor", "partly-converted"],
)
def test_fp8(settings, rounding, tmp_path, command):
    source = samples.write_source(tmp_path / "source", torch.bfloat16, **WHOLE_BLOCKS)
    folder = tmp_path / "model"
    # It asks for a GPU, which only its products need.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=transformers.FineGrainedFP8Config(**settings)
        ).save_pretrained(folder)

    dequantized = samples.float_model(source, read_back(folder, transformers.FineGrainedFP8Config))
    skipped = settings.get("modules_to_not_convert", ())
    rounded = samples.with_rounded_blocks(dequantized, rounding, skipped)
    samples.check(samples.Sample(folder, dequantized, rounded), command)


def test_fbgemm_fp8(tmp_path, command):
    """The layers and the config are its own. Its quantizer is a GPU kernel."""
    bound = 3.0
    source = samples.write_source(tmp_path / "source", torch.bfloat16)
    model = oracles.load(source, torch.bfloat16)
    values = model.state_dict()
    for path in samples.modules_with("weight", values):
        if path.endswith("_proj"):
            weight = values[f"{path}.weight"].float()
            layer = FbgemmFp8Linear(weight.shape[1], weight.shape[0], bias=False)
            layer.weight_scale.data.copy_(weight.abs().amax(dim=1, keepdim=True) / 448)
            layer.weight.data.copy_(weight / layer.weight_scale.data)
            model.set_submodule(path, layer)
            values[f"{path}.weight"] = layer.weight.float() * layer.weight_scale
    model.config.quantization_config = transformers.FbgemmFp8Config(bound, ["lm_head"])
    model.save_pretrained(tmp_path / "model")

    dequantized = samples.float_model(source, values)
    rounded = samples.with_rounded_blocks(
        dequantized, lambda x: static(x, E4M3, np.minimum(amax(x), bound) / 448)
    )
    samples.check(samples.Sample(tmp_path / "model", dequantized, rounded), command)


def test_gpt_oss_mxfp4(tmp_path, command):
    """Its quantizer is a GPU kernel, but any bytes are valid codes."""
    source = checkpoints.write_random(tmp_path / "source", GPT_OSS, torch.bfloat16)
    tensors = samples.stored_tensors(source)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(118, 124, blocks, dtype=torch.uint8)

    folder = tmp_path / "model"
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = transformers.Mxfp4Config(modules_to_not_convert=skipped)
    config.save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    dequantized = samples.float_model(source, read_back(folder, transformers.Mxfp4Config))
    samples.check(samples.Sample(folder, dequantized), command)


def test_fp8_experts(tmp_path):
    """It saves experts as modules or as stacks, but dequantizes only the former."""
    source = checkpoints.write_random(tmp_path / "source", QWEN3_MOE, torch.bfloat16)
    modules, stacks = tmp_path / "modules", tmp_path / "stacks"
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, quantization_config=transformers.FineGrainedFP8Config()
        )
    model.save_pretrained(modules)
    model.save_pretrained(stacks, save_original_format=False)

    dequantized = samples.float_model(source, read_back(modules, transformers.FineGrainedFP8Config))
    for folder in (modules, stacks):
        samples.check_weight_only_logits(samples.Sample(folder, dequantized))
