"""The same model in transformers, unquantized and eager, as a peer."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from narrowgauge import _core
from narrowgauge._bench.model import Speed, Workload, median_speed, mlp_width


def measure_transformers(
    description: _core.ModelDescription, folder: Path | None, workload: Workload, threads: int
) -> Speed:
    """Without a folder, on random weights of the described shape."""
    device = torch.device("cpu" if description.device.is_host else description.device.name)
    dtype = getattr(torch, description.dtype)
    if description.device.is_host:
        torch.set_num_threads(threads)
    models = transformers.AutoModelForCausalLM
    if folder is None:
        with device:
            model = models.from_config(_config(description), dtype=dtype).eval()
    else:
        model = models.from_pretrained(folder, dtype=dtype, use_safetensors=True).to(device)

    prompts = workload.random_prompts(description)

    def step(tokens: list[list[int]], cache: Any) -> tuple[list[list[int]], Any]:
        result = model(torch.tensor(tokens, device=device), past_key_values=cache, logits_to_keep=1)
        return result.logits.argmax(-1).tolist(), result.past_key_values

    def run() -> tuple[float, float]:
        start = time.perf_counter()
        tokens, cache = step(prompts, None)
        first_token_time = time.perf_counter()
        for _ in range(workload.steps):
            tokens, cache = step(tokens, cache)
        return first_token_time - start, time.perf_counter() - first_token_time

    with torch.inference_mode():
        return median_speed(workload, run)


def _config(description: _core.ModelDescription) -> Any:
    return transformers.AutoConfig.for_model(
        description.architecture,
        vocab_size=description.vocabulary,
        hidden_size=description.hidden_size,
        intermediate_size=mlp_width(description),
        num_hidden_layers=description.layers,
        num_attention_heads=description.query_heads,
        num_key_value_heads=description.key_value_heads,
        head_dim=description.head_size,
        max_position_embeddings=description.max_context,
    )
