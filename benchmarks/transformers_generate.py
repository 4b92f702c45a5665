"""Times `generate` of transformers on a w4a16 model, beside the same shape in plain bfloat16.

Weights are random, so nothing is downloaded. The quantized model is written to a temporary folder
and loaded as a user's would be. Compiled runs use a static cache and `fullgraph=True`, and on a GPU
CUDA graphs. A time covers the whole call, with its prompt.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import narrowgauge.transformers

GROUP = 128
# narrowgauge's attention reads a static cache in place if this divides its length.
CACHE_STEP = 16
SHAPES = {
    "llama-3.1-8b": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "tiny": {
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 256,
    },
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    modes = ["eager", "compiled"]
    parser.add_argument("--mode", choices=modes, nargs="+", default=modes)
    parser.add_argument("--prompt", type=int, default=32, help="its length in tokens")
    parser.add_argument("--steps", type=int, default=128, help="tokens after the first")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--attention", help="for w4a16, in place of narrowgauge's: sdpa")
    return parser.parse_args()


def write_quantized(plain: Any, folder: Path) -> None:
    """Random codes in place of the blocks' weights, which is quicker than rounding those."""
    tensors = {}
    for name, tensor in plain.state_dict().items():
        if not name.endswith("_proj.weight"):
            tensors[name] = tensor.cpu()
            continue
        outputs, inputs = tensor.shape
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=tensor.device)
        tensors[f"{name}_packed"] = codes.view(torch.int32).cpu()
        tensors[f"{name}_shape"] = torch.tensor(tensor.shape)
        # Of either sign, or the codes' mean of -1/2 would add up along a row.
        scales = torch.randn(outputs, inputs // GROUP) * plain.config.initializer_range / 4
        tensors[f"{name}_scale"] = scales.to(tensor.dtype)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    weights = {"num_bits": 4, "group_size": GROUP, "symmetric": True}
    quantization = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    config = {**plain.config.to_dict(), "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def build_models(arguments: argparse.Namespace) -> tuple[Any, Any]:
    config = transformers.LlamaConfig(**SHAPES[arguments.shape], eos_token_id=None, pad_token_id=0)
    with torch.device(arguments.device):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        write_quantized(plain, Path(folder))
        quantized = narrowgauge.transformers.from_pretrained(
            folder,
            model_class=transformers.AutoModelForCausalLM,
            dtype=torch.bfloat16,
            device_map=arguments.device,
            attn_implementation=arguments.attention,
        )
    return quantized, plain


def compiled_options(model: Any, tokens: int) -> dict[str, Any]:
    """One cache serves all calls. `generate` would make new ones, and so record its graph again."""
    compilation = transformers.CompileConfig(fullgraph=True, dynamic=False)
    compilation._compile_all_devices = True
    cache = transformers.StaticCache(model.config, max_cache_len=tokens + -tokens % CACHE_STEP)
    return {"past_key_values": cache, "compile_config": compilation}


def tokens_per_second(model: Any, batch: int, mode: str, arguments: argparse.Namespace) -> float:
    prompts = torch.randint(1, model.config.vocab_size, (batch, arguments.prompt)).to(model.device)
    options = {"max_new_tokens": arguments.steps + 1, "attention_mask": torch.ones_like(prompts)}
    if mode == "compiled":
        torch.compiler.reset()
        options |= compiled_options(model, arguments.prompt + arguments.steps)

    def seconds() -> float:
        if mode == "compiled":
            options["past_key_values"].reset()
        start = time.perf_counter()
        tokens = model.generate(prompts, do_sample=False, **options).cpu()
        assert tokens.shape[1] == arguments.prompt + arguments.steps + 1
        return time.perf_counter() - start

    seconds()  # compiles, and records the graphs
    median = statistics.median(seconds() for _ in range(arguments.repeats))
    return float(batch * (arguments.steps + 1) / median)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    models = build_models(arguments)
    print(f"{'mode':<10}{'batch':>6}{'bf16 tok/s':>13}{'w4a16 tok/s':>13}{'ratio':>8}")
    for mode in arguments.mode:
        for batch in arguments.batch:
            ours, plain = (tokens_per_second(model, batch, mode, arguments) for model in models)
            print(
                f"{mode:<10}{batch:>6}{plain:>13.1f}{ours:>13.1f}{ours / plain:>8.2f}", flush=True
            )


if __name__ == "__main__":
    main()
