"""Times a mixture of experts: ours, the floor and the peers."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from narrowgauge import _core
from narrowgauge._bench.linear import FLOOR, OURS

DENSE = "Linear on as many bytes"


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden_size: int
    inner_size: int


MODELS = {
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "qwen3-30b": Shape(128, 8, 2048, 768),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "deepseek-v3": Shape(256, 8, 7168, 2048),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    shapes: Sequence[Shape]
    tokens: Sequence[int]
    dtype: str
    math: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    scheme: str | None
    """None for a peer."""
    subject: str
    shape: Shape
    tokens: int
    seconds: float | None
    """None if a peer lacks the case."""
    kernels: tuple[str, str] | None = None
    """Of the experts' two products."""


def make_cases(workload: Workload, schemes: Iterable[_core.Scheme]) -> Iterator[_core.MoeCase]:
    for shape, scheme in itertools.product(workload.shapes, schemes):
        case = _core.MoeCase()
        case.scheme = scheme
        case.experts, case.top_k, case.hidden_size, case.inner_size = shape
        case.tokens = list(workload.tokens)
        case.dtype = workload.dtype
        case.math = _core.Math[workload.math]
        yield case


def measure_case(
    context: _core.Context, case: _core.MoeCase, *, beside_linear: bool
) -> Iterator[Measurement]:
    for timing in _core.time_moe(context, case):
        floor = Measurement(
            scheme=case.scheme.name,
            subject=FLOOR,
            shape=_shape_of(case),
            tokens=timing.tokens,
            seconds=timing.read_seconds,
        )
        kernels = (timing.up_kernel, timing.down_kernel)
        yield floor
        yield dataclasses.replace(floor, subject=OURS, seconds=timing.seconds, kernels=kernels)
        if beside_linear:
            seconds = _linear_seconds(context, case, timing.tokens)
            yield dataclasses.replace(floor, subject=DENSE, seconds=seconds)


def measure_peer(device: _core.Device, workload: Workload, threads: int) -> Iterator[Measurement]:
    """Imports torch."""
    from narrowgauge._bench import torch_moe

    for case in make_cases(workload, [_core.Scheme.named("none")]):
        for tokens in workload.tokens:
            yield Measurement(
                scheme=None,
                subject=torch_moe.NAME,
                shape=_shape_of(case),
                tokens=tokens,
                seconds=torch_moe.time(device, case, tokens, threads),
            )


def _shape_of(case: _core.MoeCase) -> Shape:
    return Shape(case.experts, case.top_k, case.hidden_size, case.inner_size)


def _linear_seconds(context: _core.Context, case: _core.MoeCase, tokens: int) -> float | None:
    """One token's experts as one weight, on an expert's share of the rows, as often as it takes."""
    in_use = case.experts_in_use(tokens)
    linear = _core.LinearCase()
    linear.scheme, linear.dtype, linear.math = case.scheme, case.dtype, case.math
    linear.out_features, linear.in_features = 3 * case.inner_size * case.top_k, case.hidden_size
    linear.rows = [round(tokens * case.top_k / in_use)]
    seconds = _core.time_linear(context, linear).timings[0].seconds
    return seconds and seconds * in_use / case.top_k
