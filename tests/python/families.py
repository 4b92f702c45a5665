"""A tiny model of each family, written as transformers 4 wrote its configs."""

import json

import torch
import transformers

import checkpoints

_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 211,
    "max_position_embeddings": 160,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA = {**_SIZES, "model_type": "llama", "rope_theta": 500.0}
_PHI3 = {**_SIZES, "model_type": "phi3", "hidden_size": 192, "num_attention_heads": 2}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_GEMMA = {**_SIZES, "num_attention_heads": 4, "sliding_window": 24}
_GEMMA3 = {
    **_GEMMA,
    "model_type": "gemma3_text",
    "head_dim": 48,
    "query_pre_attn_scalar": 20,
    "sliding_window_pattern": 3,
    "rope_theta": 3000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}


def _long_rope(name, pairs):
    return {
        "original_max_position_embeddings": 100,
        "rope_scaling": {
            "type": name,
            "short_factor": [1 + pair / 20 for pair in range(pairs)],
            "long_factor": [1.5 + pair for pair in range(pairs)],
        },
    }


def _yarn(**settings):
    return {"rope_scaling": {"type": "yarn", "original_max_position_embeddings": 40, **settings}}


CONFIGS = {
    "llama-linear": {**_LLAMA, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama-dynamic": {
        **_LLAMA,
        "max_position_embeddings": 100,
        "rope_scaling": {"type": "dynamic", "factor": 4.0},
    },
    "llama-yarn": {
        **_LLAMA,
        **_yarn(factor=4.0, beta_fast=4, beta_slow=0.5, mscale=2.0, mscale_all_dim=0.5),
    },
    "llama-yarn-untruncated": {**_LLAMA, **_yarn(factor=4.0, truncate=False, attention_factor=1.3)},
    "mistral": {**_SIZES, "model_type": "mistral", "sliding_window": 24, "head_dim": 32},
    "mistral-mixed": {
        **_SIZES,
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 70,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    },
    "qwen2": {**_SIZES, "model_type": "qwen2", **_QWEN_WINDOW},
    "qwen2-yarn": {
        **_SIZES,
        **_QWEN_WINDOW,
        **_yarn(factor=4.0),
        "model_type": "qwen2",
        "use_sliding_window": False,
        "max_position_embeddings": 40,
        "tie_word_embeddings": True,
    },
    "qwen3": {**_SIZES, "model_type": "qwen3", "attention_bias": True, **_QWEN_WINDOW},
    "phi3": {**_PHI3, "sliding_window": 47},
    "phi3-longrope": {**_PHI3, **_long_rope("longrope", 36), "partial_rotary_factor": 0.75},
    "phi3-first-release": {**_PHI3, **_long_rope("yarn", 48)},
    "gemma2": {
        **_GEMMA,
        "model_type": "gemma2",
        "query_pre_attn_scalar": 100,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 2.0,
    },
    "gemma2-defaults": {**_GEMMA, "model_type": "gemma2", "head_dim": 32},
    "gemma2-nulls": {
        **_GEMMA,
        "model_type": "gemma2",
        "head_dim": 32,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
    "gemma3": {**_GEMMA3, "final_logit_softcapping": 2.0},
    "gemma3-defaults": {**_GEMMA, "model_type": "gemma3_text", "num_hidden_layers": 6},
    "gemma3-multimodal": {
        "model_type": "gemma3",
        "text_config": _GEMMA3,
        "vision_config": _VISION,
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": False,
    },
    "gpt2-by-depth": {**checkpoints.TINY["gpt2"], "scale_attn_by_inverse_layer_idx": True},
}


def write(folder, settings, **save_options):
    """Leaves config.json as transformers 5 saves it."""
    folder.mkdir(exist_ok=True)
    write_config(folder, settings)
    config = transformers.AutoConfig.from_pretrained(folder)
    return checkpoints.write_random(folder, config, **save_options)


def write_config(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))


def load(folder, dtype=torch.float32):
    """Only the eager attention caps its scores."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager"
    )
