"""Tiny checkpoints for the vLLM plugin, in sizes that vLLM's attention on a CPU takes."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

import checkpoints
import mixture_families
import quantizing
import stored
from stored import AWQ, FP8, GPTQ, modelopt_config
from test_mixture_checkpoints import scrambled, smoothed
from test_quantized_models import FP8_STATIC, fp8, gptq, integers, seed_of, with_tensors

_SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
# Two ranks split the MLP's 192 channels inside a group of 64.
_LLAMA = {**checkpoints.TINY["llama"], **_SIZES, "intermediate_size": 192}
DENSE = {
    "llama": {**_LLAMA, "attention_bias": True, "mlp_bias": True},
    "one-kv-head": {**_LLAMA, "num_key_value_heads": 1},
    "wide": {**_LLAMA, "hidden_size": 256, "intermediate_size": 256},
    "phi3": {**_LLAMA, "model_type": "phi3", "pad_token_id": None},
    "falcon": {
        **_SIZES,
        "model_type": "falcon",
        "vocab_size": 211,
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
    },
}
MIXTURES = {
    name: {**mixture_families.CONFIGS[name], **_SIZES, "intermediate_size": 128}
    | {"sliding_window": None, "use_sliding_window": False}
    for name in ("mixtral", "qwen2", "qwen3", "deepseek-v3")
}
MIXTURES["gpt-oss"] = mixture_families.CONFIGS["gpt-oss"]
MIXTURES["deepseek-v3"] |= {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "rope_scaling": None,
}


def is_linear(name):
    falcons = ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h")
    return name.endswith(("_proj", "_mqa", ".w1", ".w2", ".w3", *falcons))


def awq(name, n, k, **options):
    return stored.awq(integers(name, n, k, **options))


def fp8_blocks(name, n, k, block=(32, 32)):
    return stored.fp8(n, k, block, ".weight_scale_inv", seed_of(name))


def fp8_static(name, n, k):
    """No two modules have the same scales."""
    return with_tensors(fp8(name, n, k), input_scale=np.float32(0.02 + seed_of(name) % 997 / 1e5))


def nvfp4(name, n, k):
    random = np.random.default_rng(seed_of(name))
    codes = random.integers(0, 16, (n, k))
    scales = random.integers(8, 16, (n, k // 16)).astype(np.float32)
    outer = np.float32(random.integers(8, 16) / 4096)
    tensors = {
        ".weight": stored.nibbles(codes),
        ".weight_scale": torch.from_numpy(scales).to(torch.float8_e4m3fn),
        ".weight_scale_2": outer,
        ".input_scale": np.float32(random.uniform(0.004, 0.008)),
    }
    if name.endswith(("k_proj", "v_proj")):
        tensors[f".{name[-6]}_scale"] = np.float32(KV_SCALE)
    return stored.Module(tensors, stored.E2M1[codes] * scales.repeat(16, 1) * outer)


def unlike_parts(name, n, k):
    """Each part of a merged layer has an act-order of its own, or 8 bits, or floats."""
    if name.endswith(("0.self_attn.k_proj", "1.mlp.down_proj")):
        return None
    return gptq(name, n, k, act_order=True, bits=8 if name.endswith("up_proj") else 4)


KV_SCALE = 0.03125
_UNLIKE = {**GPTQ, "desc_act": True, "dynamic": {".*up_proj": {"bits": 8}}}
_NVFP4 = modelopt_config("NVFP4", group_size=16)


@dataclasses.dataclass
class Produced:
    """A checkpoint in a producer's layout, which has a twin of floats."""

    model: str
    config: dict
    make: Callable

    def write(self, source, folder):
        return stored.write_twins(source, folder, self.config, self.make, is_linear)


@dataclasses.dataclass
class Written:
    """What `narrowgauge quantize` writes, and `narrowgauge dequantize` makes of that."""

    model: str
    flags: str

    def write(self, source, folder):
        flags = [*self.flags.split()]
        if "nvfp4" in flags:
            flags += quantizing.calibration(source)
        quantizing.quantize(source, folder / "quantized", *flags)
        quantizing.dequantize(folder / "quantized", folder / "twin")
        return folder / "quantized", folder / "twin"


CHECKPOINTS = {
    "awq": Produced("llama", {**AWQ, "group_size": 64}, functools.partial(awq, group_size=64)),
    "awq-phi3": Produced("phi3", AWQ, awq),
    "awq-falcon": Produced("falcon", AWQ, awq),
    "gptq-unlike": Produced("one-kv-head", _UNLIKE, unlike_parts),
    "smoothed": Produced("llama", modelopt_config("W4A16_AWQ", group_size=32), smoothed),
    "fp8": Produced("llama", FP8, fp8),
    "fp8-static": Produced("one-kv-head", FP8_STATIC, fp8_static),
    "fp8-blocks": Produced(
        "wide",
        {**FP8, "weight_block_size": [128, 128]},
        functools.partial(fp8_blocks, block=(128, 128)),
    ),
    "fp8-split-block": Produced(
        "llama",
        {**FP8, "weight_block_size": [128, 128]},
        functools.partial(fp8_blocks, block=(128, 128)),
    ),
    "nvfp4": Produced("llama", _NVFP4, nvfp4),
    "own-w4a16": Written("llama", "--scheme w4a16 --group-size 32 --head-scheme w8a16"),
    "own-defaults": Written("wide", "--scheme w4a16"),
    "own-qserve": Written("wide", "--scheme w4a8-int8"),
    "own-fp8-tensor": Written("llama", "--scheme w8a8-fp8-tensor"),
    "own-mxfp4": Written("llama", "--scheme mxfp4"),
    "moe-awq": Produced("qwen3", AWQ, awq),
    "moe-gptq": Produced("mixtral", {**GPTQ, "desc_act": True}, scrambled),
    "moe-fp8": Produced("mixtral", FP8_STATIC, fp8_static),
    "moe-nvfp4": Produced("qwen3", _NVFP4, nvfp4),
    "moe-latent": Produced("deepseek-v3", {**FP8, "weight_block_size": [32, 32]}, fp8_blocks),
    "moe-gpt-oss": Written("gpt-oss", "--scheme w4a16 --group-size 32"),
    "moe-own-nvfp4": Written("qwen2", "--scheme nvfp4"),
}


class Folders:
    """Writes each checkpoint when it is first asked for."""

    def __init__(self, root):
        self.root = root
        self.source = functools.cache(self._source)
        self.twins = functools.cache(self._twins)

    def _source(self, model):
        folder = self.root / model
        if model in DENSE:
            checkpoints.write_random(folder, DENSE[model])
        else:
            mixture_families.write(folder, MIXTURES[model])
        return quantizing.add_text(folder)

    def _twins(self, name):
        folder = self.root / f"{name}-twins"
        folder.mkdir()
        return CHECKPOINTS[name].write(self.source(CHECKPOINTS[name].model), folder)
