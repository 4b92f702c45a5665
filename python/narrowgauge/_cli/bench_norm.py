"""Time a residual add, an RMSNorm and FP8 quantization, fused."""

import argparse
from collections.abc import Iterator

from narrowgauge import _bench, _core, _values
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report

_LABELS = {"floor": "floor: reading as many bytes"}


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "--rows",
        type=loading.positive_integers,
        default=[16, 8192],
        metavar="M,...",
        help="rows of input (default: 16,8192)",
    )
    flag(
        "--columns",
        type=loading.positive_integer,
        default=4096,
        metavar="K",
        help="(default: 4096)",
    )
    flag(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time torch.compile too, which is slow to start",
    )
    loading.add_device_flags(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_bench_norm)


def _bench_norm(arguments: argparse.Namespace) -> None:
    device = _bench.choose_device(arguments.device)
    context = _core.Context(device, _values.thread_count(arguments.threads))
    dtype = arguments.dtype or ("float32" if device.is_host else "bfloat16")
    shapes = [(rows, arguments.columns) for rows in arguments.rows]

    ours = [_core.time_norm(context, *shape, dtype) for shape in shapes]
    # Two inputs come in; their sum and a byte of code go out.
    element_bytes = 3 * _core.bit_width(dtype) // 8 + 1
    floor = [_core.read_seconds(context, m * k * element_bytes) for m, k in shapes]
    seconds = {"floor": floor, "narrowgauge": ours}
    absence = _bench.why_absent("torch") if arguments.peers else None
    if arguments.peers and not absence:
        from narrowgauge._bench import torch_norm

        output.note("timing the peer")
        seconds["torch.compile"] = [torch_norm.time(device, shape, dtype) for shape in shapes]

    report = {
        **output.device_fields(device, context.hardware),
        "dtype": dtype,
        "shapes": shapes,
        "seconds": seconds,
        "missing_peer": absence,
    }
    output.print_report(report, arguments, _lines)


def _lines(report: Report) -> Iterator[str]:
    device = output.device_label(report)
    yield f"Microseconds a call on {device}, with {report['dtype']} input."
    yield ""
    heading = ("", *("{} x {}".format(*shape) for shape in report["shapes"]))
    body = [
        (_LABELS.get(subject, subject), *(f"{each * 1e6:.1f}" for each in seconds))
        for subject, seconds in report["seconds"].items()
    ]
    yield from output.table([heading, *body], text_columns=1)
    if report["missing_peer"]:
        yield f"- torch: {report['missing_peer']}"
