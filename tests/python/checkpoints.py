"""The models that the tests run. As a script, writes the cut of the real model to a folder."""

import sys

import safetensors.torch
import torch
import transformers

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "openai-community/gpt2"

CUT_LAYERS = 4
CUT_VOCABULARY = 4096

# Sizes that are no multiple of a group or a tile, with grouped queries.
_LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 211,
    "max_position_embeddings": 160,
    "eos_token_id": None,
}
_GPT2 = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_embd": 144,
    "n_head": 3,
    "vocab_size": 211,
    "n_positions": 160,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

TINY = {
    "llama": _LLAMA,
    "llama-tied": {**_LLAMA, "tie_word_embeddings": True, "num_key_value_heads": 6},
    "llama-biases": {**_LLAMA, "attention_bias": True, "mlp_bias": True, "head_dim": 40},
    "llama3-rope": {**_LLAMA, "rope_parameters": _LLAMA3_ROPE, "num_key_value_heads": 1},
    "gpt2": _GPT2,
    "gpt2-untied": {**_GPT2, "tie_word_embeddings": False, "n_inner": 100},
}

SMOLLM2_SHAPE = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


def write_random(folder, settings, dtype=torch.float32, **save_options):
    """Biases and norms are random too: at their usual 0 and 1, dropping them would not show."""
    torch.manual_seed(0)
    is_config = isinstance(settings, transformers.PretrainedConfig)
    config = settings if is_config else transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=config.get_text_config().hidden_size ** -0.5)
    model.to(dtype).save_pretrained(folder, **save_options)
    return folder


def change_tensor(folder, name, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors[name] = change(tensors[name])
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


def write_cut(folder):
    """The real model's first layers and first tokens: small enough to carry anywhere."""
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.bfloat16)
    model.model.layers = model.model.layers[:CUT_LAYERS]
    model.config.num_hidden_layers = CUT_LAYERS
    model.resize_token_embeddings(CUT_VOCABULARY)
    model.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    write_cut(sys.argv[1])
