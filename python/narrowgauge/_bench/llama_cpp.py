"""A model of the same shape in llama.cpp, or a fork of it, as a peer on a CPU."""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np

from narrowgauge import _core
from narrowgauge._bench.model import Speed, Workload, mlp_width

_Type = gguf.GGMLQuantizationType
_TYPE_AS_WIDE = {
    "int4": _Type.Q4_0,
    "float4_e2m1fn": _Type.Q4_0,
    "int8": _Type.Q8_0,
    "float8_e4m3fn": _Type.Q8_0,
    "float16": _Type.F16,
    "bfloat16": _Type.BF16,
    "float32": _Type.F32,
}
_DISTINCT_ROWS = 509


def measure_llama_cpp(
    description: _core.ModelDescription, command: Sequence[str], workload: Workload, threads: int
) -> Speed:
    """`command` starts `llama-bench`, which generates from an empty context and does not sample."""
    if workload.batch != 1:
        raise NotImplementedError("llama-bench runs one sequence")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "random.gguf"
        write_gguf(description, path)
        flags = {
            "--model": path,
            "--n-prompt": workload.prompt_tokens,
            "--n-gen": workload.steps,
            "--repetitions": workload.repeats,
            "--threads": threads,
            "--n-gpu-layers": 0,
            "--output": "json",
        }
        words = [str(word) for flag in flags.items() for word in flag]
        result = subprocess.run([*command, *words], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        complaints = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        raise RuntimeError(complaints[-1])
    prompt, generation = json.loads(result.stdout)
    return Speed(
        statistics.median(prompt["samples_ts"]), statistics.median(generation["samples_ts"])
    )


def write_gguf(description: _core.ModelDescription, path: Path) -> None:
    """A Llama of random weights, which are as wide as the described model's."""
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(description.vocabulary)
    writer.add_context_length(description.max_context)
    writer.add_block_count(description.layers)
    writer.add_embedding_length(description.hidden_size)
    writer.add_feed_forward_length(mlp_width(description))
    writer.add_head_count(description.query_heads)
    writer.add_head_count_kv(description.key_value_heads)
    writer.add_key_length(description.head_size)
    writer.add_value_length(description.head_size)
    writer.add_rope_dimension_count(description.head_size)
    writer.add_layer_norm_rms_eps(1e-5)

    random = np.random.default_rng(0)
    for name, (rows, columns), kind in _matrices(description):
        # Repeated rows cost a kernel as much as distinct ones, and are much quicker to round.
        floats = random.standard_normal((_DISTINCT_ROWS, columns), np.float32) / columns**0.5
        stored = gguf.quantize(floats, kind)[np.arange(rows) % _DISTINCT_ROWS]
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=kind)
    for name in _norms(description):
        writer.add_tensor(f"{name}.weight", np.ones(description.hidden_size, np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _matrices(description: _core.ModelDescription) -> Iterator[tuple[str, tuple[int, int], _Type]]:
    hidden, width = description.hidden_size, mlp_width(description)
    queries = description.query_heads * description.head_size
    keys = description.key_value_heads * description.head_size
    block_type = _TYPE_AS_WIDE[description.projections[0].element]
    head_type = _TYPE_AS_WIDE[description.projections[-1].element]
    block = {
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_gate": (width, hidden),
        "ffn_up": (width, hidden),
        "ffn_down": (hidden, width),
    }
    # The head is never tied, because llama.cpp does not repack an embedding for its fast kernels.
    for name in ("token_embd", "output"):
        yield name, (description.vocabulary, hidden), head_type
    for layer in range(description.layers):
        for name, shape in block.items():
            yield f"blk.{layer}.{name}", shape, block_type


def _norms(description: _core.ModelDescription) -> Iterator[str]:
    yield "output_norm"
    for layer in range(description.layers):
        yield f"blk.{layer}.attn_norm"
        yield f"blk.{layer}.ffn_norm"
