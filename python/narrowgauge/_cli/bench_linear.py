"""Time the projections of one block, or any shape, in each scheme."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator

from tqdm import tqdm

from narrowgauge import _bench, _core, _scheme, _values
from narrowgauge._bench import linear
from narrowgauge._cli import loading, output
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
        type=lambda text: [name.strip() for name in text.split(",")],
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
    flag(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time torch's products too",
    )
    loading.add_compute_flags(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_bench_linear)


def _bench_linear(arguments: argparse.Namespace) -> None:
    names = list(dict.fromkeys(arguments.scheme or _core.Scheme.names()))
    schemes = [_scheme.native_scheme(n, arguments.group_size, arguments.weight_only) for n in names]
    device = _bench.choose_device(arguments.device)
    context = _core.Context(device, _values.thread_count(arguments.threads))
    shapes = arguments.shape or linear.block_shapes(arguments.model or _bench.default_model(device))
    workload = linear.Workload(
        shapes=list(dict.fromkeys(shapes)),
        rows=sorted(set(arguments.rows or (_HOST_ROWS if device.is_host else _GPU_ROWS))),
        dtype=arguments.dtype or ("float32" if device.is_host else "bfloat16"),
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

    report = {
        **output.device_fields(device, context.hardware),
        **dataclasses.asdict(workload),
        "schemes": {scheme.name: output.scheme_fields(scheme) for scheme in schemes},
        "measurements": [dataclasses.asdict(each) for each in measurements],
    }
    output.print_report(report, arguments, functools.partial(_lines, per_shape=arguments.per_shape))


def _lines(report: Report, per_shape: bool) -> Iterator[str]:
    device = output.device_label(report)
    yield f"Microseconds a call on {device}, with {report['dtype']} input and output."
    shapes = report["shapes"]
    sections = [[shape] for shape in shapes] if per_shape and len(shapes) > 1 else []
    for section in [*sections, shapes]:
        yield ""
        yield "N x K = " + " + ".join("{} x {}".format(*shape) for shape in section)
        measurements = [each for each in report["measurements"] if each["shape"] in section]
        yield from _table(measurements, report["rows"])

    refused = (each for each in report["measurements"] if each["refusal"])
    reasons = dict.fromkeys(f"- {_label(each)}: {each['refusal']}" for each in refused)
    if reasons:
        yield ""
        yield from reasons


def _label(measurement: Report) -> str:
    subject: str = measurement["subject"]
    if subject == linear.FLOOR:
        return "floor: reading the weights"
    return f"{subject}, input already quantized" if measurement["prequantized"] else subject


def _table(measurements: list[Report], row_counts: list[int]) -> list[str]:
    """One line a subject; each cell is a sum over the shapes."""
    lines: dict[tuple[str, str], list[Report]] = {}
    for each in measurements:
        lines.setdefault((each["scheme"] or "peer", _label(each)), []).append(each)

    def cell(line: list[Report], rows: int) -> str:
        seconds = [each["seconds"] for each in line if each["rows"] == rows]
        return "-" if None in seconds or not seconds else f"{sum(seconds) * 1e6:.1f}"

    heading = ("scheme", "", *(f"M={rows}" for rows in row_counts))
    body = [(*label, *(cell(line, rows) for rows in row_counts)) for label, line in lines.items()]
    return output.table([heading, *body], text_columns=2)
