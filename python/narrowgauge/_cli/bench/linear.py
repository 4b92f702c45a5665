"""Time the projections of one block, or any shape, in each scheme."""

import argparse
import dataclasses
from collections.abc import Iterator

from tqdm import tqdm

from narrowgauge import _bench, _core, _scheme
from narrowgauge._bench import linear
from narrowgauge._cli import loading, output
from narrowgauge._cli.bench import by_scheme, comparison
from narrowgauge._cli.bench.chart import Chart
from narrowgauge._cli.output import Report
from narrowgauge._errors import InvalidArgument

_GPU_ROWS = (1, 16, 64, 256, 4096)
_HOST_ROWS = (1, 16, 256)


def _shape(text: str) -> linear.Shape:
    extents = loading.positive_integers(text)
    if len(extents) != 2:
        raise argparse.ArgumentTypeError(f"must be two numbers, N,K, but is {text!r}")
    return extents[0], extents[1]


def configure(parser: argparse.ArgumentParser) -> None:
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument(
        "--model",
        choices=_core.random_model_names(),
        help="whose block to time (default: llama-3.1-8b on a GPU, llama-3.2-1b on a CPU)",
    )
    shapes.add_argument(
        "--shape",
        type=_shape,
        action="append",
        metavar="N,K",
        help="a weight's outputs and inputs; may be repeated",
    )
    flag = parser.add_argument
    flag(
        "--scheme",
        type=loading.names,
        action="extend",
        metavar="S,...",
        help=f"any of {', '.join(_core.Scheme.names())} (default: all)",
    )
    flag(
        "--rows",
        type=loading.positive_integers,
        action="extend",
        metavar="M,...",
        help="rows of input (default: 1,16,64,256,4096 on a GPU, 1,16,256 on a CPU)",
    )
    flag("--kernel", help="force a kernel; `inspect` shows their names")
    flag("--per-shape", action="store_true", help="show each shape as well as their sum")
    comparison.add_peers_flag(parser, "time torch's products too, and on a GPU Humming's")
    loading.add_compute_flags(parser)


def measure(arguments: argparse.Namespace) -> Report:
    names = list(dict.fromkeys(arguments.scheme or _core.Scheme.names()))
    schemes = [_scheme.native_scheme(n, arguments.group_size, arguments.weight_only) for n in names]
    run = comparison.Comparison(arguments)
    device, context = run.device, run.context
    shapes = arguments.shape or linear.block_shapes(arguments.model or _bench.default_model(device))
    workload = linear.Workload(
        shapes=list(dict.fromkeys(shapes)),
        rows=sorted(set(arguments.rows or (_HOST_ROWS if device.is_host else _GPU_ROWS))),
        dtype=run.dtype,
        math=arguments.math,
    )

    distinct_schemes = {scheme.name: scheme for scheme in schemes}.values()
    cases = list(linear.make_cases(workload, distinct_schemes, arguments.kernel))
    _core.prepare_linear(context, cases)
    measurements: list[linear.Measurement] = []
    for case in tqdm(cases, desc="timing", unit="weight", leave=False, disable=None):
        measurements += linear.measure_case(context, case)
    ours = [each for each in measurements if each.subject == linear.OURS]
    if all(each.refusal for each in ours):
        raise InvalidArgument(ours[0].refusal)
    if arguments.peers:
        output.note("timing the peers")
        measurements += linear.measure_peers(device, workload, names, context.hardware.processors)

    return {
        **output.device_fields(device, context.hardware),
        **dataclasses.asdict(workload),
        "schemes": {scheme.name: output.scheme_fields(scheme) for scheme in schemes},
        "forced_kernel": arguments.kernel,
        "per_shape": arguments.per_shape,
        "measurements": [dataclasses.asdict(each) for each in measurements],
    }


def lines(report: Report) -> Iterator[str]:
    device = output.device_label(report)
    yield f"Microseconds a call on {device}, with {report['dtype']} input and output."
    for title, sums in _sections(report):
        yield ""
        yield title
        yield from by_scheme.table(sums, _sizes(report), floor="reading the weights")

    refused = (each for each in report["measurements"] if each["refusal"])
    reasons = dict.fromkeys(f"- {_label(each)}: {each['refusal']}" for each in refused)
    if reasons:
        yield ""
        yield from reasons


def _sizes(report: Report) -> list[str]:
    return [f"M={rows}" for rows in report["rows"]]


def _label(measurement: Report) -> str:
    subject: str = measurement["subject"]
    return f"{subject}, input already quantized" if measurement["prequantized"] else subject


def _sections(report: Report) -> Iterator[tuple[str, by_scheme.Seconds]]:
    shapes = report["shapes"]
    alone = [[shape] for shape in shapes] if report["per_shape"] and len(shapes) > 1 else []
    for section in [*alone, shapes]:
        title = "N x K = " + " + ".join("{} x {}".format(*shape) for shape in section)
        measurements = [each for each in report["measurements"] if each["shape"] in section]
        yield title, _sums(measurements, report["rows"])


def _sums(measurements: list[Report], row_counts: list[int]) -> by_scheme.Seconds:
    by_subject: dict[tuple[str, str], list[Report]] = {}
    for each in measurements:
        by_subject.setdefault((each["scheme"] or by_scheme.PEER, _label(each)), []).append(each)

    def total(own: list[Report], rows: int) -> float | None:
        seconds = [each["seconds"] for each in own if each["rows"] == rows]
        return None if None in seconds or not seconds else sum(seconds)

    return {key: [total(own, rows) for rows in row_counts] for key, own in by_subject.items()}


def charts(report: Report) -> Iterator[Chart]:
    kernel = f", on {report['forced_kernel']}" if report["forced_kernel"] else ""
    for title, sums in _sections(report):
        panels = by_scheme.panels(sums, _sizes(report))
        yield Chart(f"Linear, {title}, {report['math']} math{kernel}", panels)
