"""Time a residual add, an RMSNorm and FP8 quantization, fused."""

import argparse
from collections.abc import Iterator

from narrowgauge import _core
from narrowgauge._cli import loading
from narrowgauge._cli.bench import comparison
from narrowgauge._cli.bench.chart import Chart
from narrowgauge._cli.output import Report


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
    comparison.add_flags(parser, peers_help="time torch.compile too, which is slow to start")


def measure(arguments: argparse.Namespace) -> Report:
    run = comparison.Comparison(arguments)
    shapes = [(rows, arguments.columns) for rows in arguments.rows]

    def time_peers() -> comparison.Seconds:
        from narrowgauge._bench import torch_norm

        return {"torch.compile": [torch_norm.time(run.device, each, run.dtype) for each in shapes]}

    ours = [_core.time_norm(run.context, *shape, run.dtype) for shape in shapes]
    # Two inputs come in; their sum and a byte of code go out.
    element_bytes = 3 * _core.bit_width(run.dtype) // 8 + 1
    report = run.measure(ours, [m * k * element_bytes for m, k in shapes], time_peers)
    return {**report, "shapes": shapes}


def _labels(report: Report) -> list[list[str]]:
    return [["{} x {}".format(*shape)] for shape in report["shapes"]]


def lines(report: Report) -> Iterator[str]:
    return comparison.lines(report, ["rows x columns"], _labels(report))


def charts(report: Report) -> Iterator[Chart]:
    yield comparison.chart(report, "Residual, RMSNorm and FP8 quantization", _labels(report))
