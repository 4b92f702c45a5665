"""Times the loading of 4-bit checkpoints on the CPU, and measures its peak resident memory.

Each checkpoint is random bytes in a real model's shapes, in a temporary folder of up to 6 GB.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors.numpy

import narrowgauge

Tensors = dict[str, npt.NDArray[Any]]

GROUP_SIZE = 128
LOADS = 3
RANDOM = np.random.default_rng(0)


class Llama(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool = False

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each one's outputs and inputs."""
        hidden, inner = self.hidden_size, self.intermediate_size
        keys = hidden // self.num_attention_heads * self.num_key_value_heads
        return {
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }


MODELS = {
    "tinyllama-1.1b": Llama(22, 2048, 5632, 32, 4, 32000),
    "llama-3.2-1b": Llama(16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True),
    "solar-10.7b": Llama(48, 4096, 14336, 32, 8, 32000),
}
FORMATS: dict[str, dict[str, Any]] = {
    "gptq": {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "sym": False,
        "desc_act": False,
    },
    "gptq-act-order": {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "sym": False,
        "desc_act": True,
    },
    "awq": {"quant_method": "awq", "version": "gemm", "zero_point": True},
}


class Load(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def words(*shape: int) -> npt.NDArray[np.int32]:
    return RANDOM.integers(-(2**31), 2**31, shape, np.int32)


def halves(*shape: int) -> npt.NDArray[np.float16]:
    """Between 2^-9 and 2^-7."""
    return RANDOM.integers(0x1800, 0x2000, shape, np.uint16).view(np.float16)


def quantized_module(outputs: int, inputs: int, settings: dict[str, Any]) -> Tensors:
    groups = inputs // GROUP_SIZE
    parts: Tensors = {"qzeros": words(groups, outputs // 8), "scales": halves(groups, outputs)}
    if settings["quant_method"] == "awq":
        return {**parts, "qweight": words(inputs, outputs // 8)}
    # Modules that share an input also share its order.
    order = (
        np.random.default_rng(inputs).permutation(inputs)
        if settings["desc_act"]
        else np.arange(inputs)
    )
    return {
        **parts,
        "qweight": words(inputs // 8, outputs),
        "g_idx": (order // GROUP_SIZE).astype(np.int32),
    }


def shards(model: Llama, settings: dict[str, Any]) -> Iterator[Tensors]:
    yield {
        "model.embed_tokens.weight": halves(model.vocab_size, model.hidden_size),
        "model.norm.weight": halves(model.hidden_size),
    }
    if not model.tie_word_embeddings:
        yield {"lm_head.weight": halves(model.vocab_size, model.hidden_size)}
    for layer in range(model.num_hidden_layers):
        norms = ("input_layernorm", "post_attention_layernorm")
        block: Tensors = {f"{norm}.weight": halves(model.hidden_size) for norm in norms}
        for module, shape in model.projections().items():
            for part, tensor in quantized_module(*shape, settings).items():
                block[f"{module}.{part}"] = tensor
        yield {f"model.layers.{layer}.{name}": tensor for name, tensor in block.items()}


def write_checkpoint(folder: Path, model: Llama, settings: dict[str, Any]) -> None:
    quantization = {**settings, "bits": 4, "group_size": GROUP_SIZE}
    config = {"model_type": "llama", **model._asdict(), "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    files: dict[str, str] = {}
    for number, tensors in enumerate(shards(model, settings)):
        file = f"model-{number}.safetensors"
        safetensors.numpy.save_file(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def load(folder: Path) -> Load:
    """The peak includes a first token, so that nothing can have been put off until then."""
    start, cpu_start = time.perf_counter(), time.process_time()
    model = narrowgauge.load(folder, device="cpu")
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    model.logits([1])
    status = Path("/proc/self/status").read_text()
    return Load(
        seconds, cpu_seconds, peak_bytes=1024 * int(status.partition("VmHWM:")[2].split()[0])
    )


def measure(model: str, kind: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(folder, MODELS[model], FORMATS[kind])
        os.sync()
        size = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
            loads = [fresh_process.apply(load, [folder]) for _ in range(LOADS)]
    seconds = statistics.median(each.seconds for each in loads)
    cpu_seconds = statistics.median(each.cpu_seconds for each in loads)
    peak = max(each.peak_bytes for each in loads) / 1e9
    figures = (size, seconds, cpu_seconds, cpu_seconds / size, peak, 1.2 * size + 0.3)
    return f"| `{model}` | `{kind}` | {' | '.join(f'{figure:.2f}' for figure in figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    print(
        "| Shapes | Format | Files, GB | Wall, s | CPU, s | CPU, s per GB | Peak, GB | Bound, GB |"
    )
    print("|---" * 8 + "|")
    for model in arguments.models:
        for kind in arguments.formats:
            print(measure(model, kind), flush=True)


if __name__ == "__main__":
    main()
