"""Times a whole model: a prompt, then generation."""

import dataclasses
import statistics
from collections.abc import Callable

import numpy as np

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument
from narrowgauge._request import Request, start

_MAX_READ_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True)
class Workload:
    prompt: list[int]
    steps: int
    """Tokens to generate after the first, which comes with the prompt."""
    repeats: int


@dataclasses.dataclass(frozen=True)
class Speed:
    prompt_tokens_per_second: float
    generated_tokens_per_second: float


def random_prompt(model: _core.ModelDescription, tokens: int, steps: int) -> list[int]:
    if tokens + steps + 1 > model.max_context:
        raise InvalidArgument(
            f"bench: a prompt of {tokens} tokens and {steps} more after the first "
            f"do not fit the model's context of {model.max_context}"
        )
    return [int(token) for token in np.random.default_rng(0).integers(0, model.vocabulary, tokens)]


def median_speed(workload: Workload, run: Callable[[], tuple[float, float]]) -> Speed:
    """`run` returns the seconds to the first token, and from there to the last."""
    run()
    prompt_seconds, generation_seconds = zip(*(run() for _ in range(workload.repeats)), strict=True)
    return Speed(
        len(workload.prompt) / statistics.median(prompt_seconds),
        workload.steps / statistics.median(generation_seconds),
    )


def measure_model(model: _core.Model, context: _core.Context, workload: Workload) -> Speed:
    options = _core.GenerationOptions()
    options.max_tokens = workload.steps + 1
    options.ignore_model_stop_tokens = True

    def run() -> tuple[float, float]:
        request: Request[int] = Request(workload.prompt, iter)
        (generation,) = start([request], options, model, context)
        list(generation)
        return generation.prompt_seconds, generation.generation_seconds

    return median_speed(workload, run)


def measure_read_rate(model: _core.ModelDescription, context: _core.Context) -> float:
    """In bytes a second."""
    size = min(model.weight_bytes_per_token, _MAX_READ_BYTES)
    return size / _core.read_seconds(context, size)
