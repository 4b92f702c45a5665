"""Times single products: ours, the floor and the peers."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from narrowgauge import _core
from narrowgauge._bench import why_absent
from narrowgauge._errors import InvalidArgument, first_line

Shape = tuple[int, int]

OURS = "narrowgauge"
FLOOR = "floor"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    shapes: Sequence[Shape]
    rows: Sequence[int]
    dtype: str
    math: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """The time of one product, or why there is none."""

    scheme: str | None
    """None for a peer."""
    subject: str
    prequantized: bool = False
    """Whether our layer was given its input already quantized."""
    shape: Shape
    rows: int
    seconds: float | None = None
    kernel: str | None = None
    refusal: str | None = None


def block_shapes(model: str) -> list[Shape]:
    """The projections of one block of a named model."""
    options = _core.LoadOptions()
    options.device = _core.Device.named("cpu")
    description = _core.describe_random_model(model, options)
    if description.experts:
        raise InvalidArgument(f"{model} has experts, whose layers `bench moe` times")
    projections = description.projections
    return [(each.out_features, each.in_features) for each in projections if each.name != "head"]


def make_cases(
    workload: Workload, schemes: Iterable[_core.Scheme], kernel: str | None
) -> Iterator[_core.LinearCase]:
    for scheme, shape in itertools.product(schemes, workload.shapes):
        case = _core.LinearCase()
        case.scheme = scheme
        case.out_features, case.in_features = shape
        case.rows = list(workload.rows)
        case.dtype = workload.dtype
        case.math = _core.Math[workload.math]
        case.kernel = kernel or ""
        yield case


def measure_case(context: _core.Context, case: _core.LinearCase) -> Iterator[Measurement]:
    result = _core.time_linear(context, case)
    for timing in result.timings:
        floor = Measurement(
            scheme=case.scheme.name,
            subject=FLOOR,
            shape=(case.out_features, case.in_features),
            rows=timing.rows,
            seconds=result.read_seconds,
        )
        ours = dataclasses.replace(
            floor,
            subject=OURS,
            seconds=timing.seconds,
            kernel=timing.kernel or None,
            refusal=timing.refusal or None,
        )
        yield floor
        yield ours
        if (seconds := timing.prequantized_seconds) is not None:
            yield dataclasses.replace(ours, prequantized=True, seconds=seconds)


def measure_peers(
    device: _core.Device, workload: Workload, schemes: Sequence[str], threads: int
) -> Iterator[Measurement]:
    def blanks(subject: str, refusal: str | None = None) -> Iterator[Measurement]:
        for shape in workload.shapes:
            for rows in workload.rows:
                yield Measurement(
                    scheme=None, subject=subject, shape=shape, rows=rows, refusal=refusal
                )

    if absence := why_absent("torch"):
        yield from blanks("torch", absence)
        return

    from narrowgauge._bench.torch_linear import Refused, TorchPeers

    try:
        torch_peers = TorchPeers(device, workload.dtype, threads)
    except Refused as refusal:
        yield from blanks("torch", first_line(refusal))
        return
    for peer in torch_peers.peers(schemes):
        for blank in blanks(peer.name):
            try:
                seconds = torch_peers.time(peer, blank.shape, blank.rows)
                yield dataclasses.replace(blank, seconds=seconds)
            except Refused as refusal:
                yield dataclasses.replace(blank, refusal=first_line(refusal))
