"""A tiny model of each family with experts, written as its publishers write their configs."""

import torch
import transformers

import families

# No expert's weight is square, and every weight's inputs divide into groups of 32.
_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "vocab_size": 211,
    "max_position_embeddings": 160,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_QWEN = {**_SIZES, "num_experts": 7, "moe_intermediate_size": 64, "rope_theta": 500.0}
_WINDOW = {"use_sliding_window": True, "sliding_window": 24}
_DEEPSEEK = {
    **_SIZES,
    "num_key_value_heads": 4,
    "n_routed_experts": 12,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "routed_scaling_factor": 1.5,
    "rope_theta": 500.0,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}

CONFIGS = {
    "mixtral": {**_SIZES, "model_type": "mixtral", "num_local_experts": 5, "sliding_window": 24},
    "qwen2": {
        **_QWEN,
        **_WINDOW,
        "model_type": "qwen2_moe",
        "shared_expert_intermediate_size": 128,
        "max_window_layers": 2,
        "mlp_only_layers": [1],
    },
    "qwen3": {**_QWEN, "model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True},
    "qwen3-sparse": {
        **_QWEN,
        **_WINDOW,
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 2,
        "attention_bias": True,
        "hidden_act": "gelu",
        "tie_word_embeddings": True,
    },
    "deepseek-v2": {
        **_DEEPSEEK,
        **_GROUPS,
        "model_type": "deepseek_v2",
        "topk_method": "group_limited_greedy",
        "rope_scaling": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek-v2-lite": {
        **_DEEPSEEK,
        **_GROUPS,
        "model_type": "deepseek_v2",
        "topk_method": "greedy",
        "num_attention_heads": 24,
        "num_key_value_heads": 24,
        "q_lora_rank": None,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "deepseek-v3": {
        **_DEEPSEEK,
        **_GROUPS,
        "model_type": "deepseek_v3",
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "rope_scaling": {**_YARN, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "deepseek-v3-odd": {
        **_DEEPSEEK,
        "model_type": "deepseek_v3",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "first_k_dense_replace": 0,
        "rope_interleave": False,
        "attention_bias": True,
        "rms_norm_eps": 0.01,
        "moe_intermediate_size": 37,
        "q_lora_rank": 19,
        "kv_lora_rank": 21,
        "qk_nope_head_dim": 7,
        "qk_rope_head_dim": 6,
        "v_head_dim": 5,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0},
    },
    "gpt-oss": {
        **_SIZES,
        "model_type": "gpt_oss",
        "num_local_experts": 6,
        "head_dim": 32,
        "sliding_window": 24,
        "max_position_embeddings": 131072,
        "swiglu_limit": 7.0,
    },
}
# One of each family.
MAIN = ["mixtral", "qwen2", "qwen3", "deepseek-v2", "deepseek-v3", "gpt-oss"]


def with_every_expert(name):
    """The same model, but each token gets all the experts, so that no rounding can tip a route."""
    settings = CONFIGS[name]
    keys = ("num_experts", "num_local_experts", "n_routed_experts")
    experts = next(settings[key] for key in keys if key in settings)
    groups = {"topk_group": settings["n_group"]} if "n_group" in settings else {}
    return {**settings, **groups, "num_experts_per_tok": experts}


def write(folder, settings, dtype=torch.float32, **save_options):
    """Leaves config.json as transformers 5 saves it."""
    folder.mkdir(exist_ok=True)
    families.write_config(folder, settings)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("sinks"):
            tensor.normal_(mean=1)
        elif name.endswith("bias"):
            tensor.normal_(std=0.2)
        elif tensor.ndim == 1:
            tensor.normal_(mean=1, std=0.2)
        else:
            tensor.normal_(std=config.hidden_size**-0.5)
    if config.model_type == "gpt_oss":
        for layer in model.model.layers:
            # Enough for the gate's limit to matter.
            layer.mlp.experts.gate_up_proj.data *= 4
            layer.mlp.experts.down_proj.data /= 8
    model.to(dtype).save_pretrained(folder, **save_options)
    return folder


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
