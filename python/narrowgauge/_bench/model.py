"""Times a whole model: a prompt, then generation."""

import dataclasses
import statistics
from collections.abc import Callable

import numpy as np

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument
from narrowgauge._request import Request, start

# No power of two: streams that lie 2^27 bytes apart read 15% slower on Zen 3.
_MAX_READ_BYTES = 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    prompt_tokens: int
    steps: int
    """Tokens to generate after the first, which comes with the prompt."""
    repeats: int
    batch: int = 1

    def random_prompts(self, model: _core.ModelDescription) -> list[list[int]]:
        if self.prompt_tokens + self.steps + 1 > model.max_context:
            raise InvalidArgument(
                f"bench: a prompt of {self.prompt_tokens} tokens and {self.steps} more after the "
                f"first do not fit the model's context of {model.max_context}"
            )
        shape = self.batch, self.prompt_tokens
        prompts: list[list[int]] = (
            np.random.default_rng(0).integers(0, model.vocabulary, shape).tolist()
        )
        return prompts


@dataclasses.dataclass(frozen=True)
class Speed:
    """Of all sequences together."""

    prompt_tokens_per_second: float
    generated_tokens_per_second: float


def median_speed(workload: Workload, run: Callable[[], tuple[float, float]]) -> Speed:
    """`run` returns the seconds to the first token, and from there to the last."""
    run()
    prompt_seconds, generation_seconds = zip(*(run() for _ in range(workload.repeats)), strict=True)
    return Speed(
        workload.batch * workload.prompt_tokens / statistics.median(prompt_seconds),
        workload.batch * workload.steps / statistics.median(generation_seconds),
    )


def measure_model(model: _core.Model, context: _core.Context, workload: Workload) -> Speed:
    options = _core.GenerationOptions()
    options.max_tokens = workload.steps + 1
    options.ignore_model_stop_tokens = True
    prompts = workload.random_prompts(model.description)
    requests: list[Request[int]] = [Request(prompt, iter) for prompt in prompts]

    def run() -> tuple[float, float]:
        # Following one sequence advances them all.
        generation = start(requests, options, model, context)[0]
        list(generation)
        return generation.prompt_seconds, generation.generation_seconds

    return median_speed(workload, run)


def mlp_width(model: _core.ModelDescription) -> int:
    """For peers that are given random weights of the model's shape."""
    if model.experts:
        raise NotImplementedError("its random weights cannot have experts")
    return next(each.in_features for each in model.projections if each.name == "down")


def measure_read_rate(model: _core.ModelDescription, context: _core.Context) -> float:
    """In bytes a second."""
    size = min(model.weight_bytes_per_token, _MAX_READ_BYTES)
    return size / _core.read_seconds(context, size)
