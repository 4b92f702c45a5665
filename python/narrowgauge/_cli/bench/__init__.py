"""Measure speed, beside the floor and the peers. With no BENCHMARK, run all the published ones."""

import argparse
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from narrowgauge import _bench
from narrowgauge._cli import loading, output, plot
from narrowgauge._cli.bench import attention, chart, linear, model, moe, norm, suite
from narrowgauge._cli.output import Report
from narrowgauge._errors import DeviceError, InvalidArgument


class _Benchmark(Protocol):
    def configure(self, parser: argparse.ArgumentParser) -> None: ...
    def measure(self, arguments: argparse.Namespace) -> Report: ...
    def lines(self, report: Report) -> Iterable[str]: ...
    def charts(self, report: Report) -> Iterable[chart.Chart]: ...


_BENCHMARKS: dict[str, _Benchmark] = {
    "linear": linear,
    "norm": norm,
    "moe": moe,
    "attention": attention,
    "model": model,
}
_PLOT_HELP = "draw the times: .svg, .png or .pdf"
_SUITE_FLAGS = ("device", "threads", "json", "plot")


def configure(parser: argparse.ArgumentParser) -> None:
    # Under names of their own, because a benchmark's defaults would overwrite them.
    flag = parser.add_argument
    flag(
        "--device", dest="suite_device", metavar="DEVICE", help="auto (the default), cpu or cuda:N"
    )
    flag(
        "--threads",
        dest="suite_threads",
        type=loading.positive_integer,
        metavar="N",
        help="CPU threads (default: all)",
    )
    flag("--json", dest="suite_json", action="store_true", help="print the reports as JSON")
    flag("--plot", dest="suite_plot", type=Path, metavar="FILE", help=_PLOT_HELP)
    parser.set_defaults(command=functools.partial(_run_suite, parser))

    subparsers = parser.add_subparsers(metavar="BENCHMARK")
    for name, benchmark in _BENCHMARKS.items():
        subparser = subparsers.add_parser(name, help=benchmark.__doc__)
        benchmark.configure(subparser)
        output.add_json_flag(subparser)
        subparser.add_argument("--plot", type=Path, metavar="FILE", help=_PLOT_HELP)
        subparser.set_defaults(command=_run_one, benchmark=benchmark)


def _run_one(arguments: argparse.Namespace) -> None:
    for name in _SUITE_FLAGS:
        if getattr(arguments, f"suite_{name}"):
            raise InvalidArgument(f"--{name} must follow the benchmark's name")
    if arguments.plot is not None:
        plot.check(arguments.plot)
    benchmark: _Benchmark = arguments.benchmark
    report = benchmark.measure(arguments)
    output.print_report(report, arguments, benchmark.lines)
    if arguments.plot is not None:
        _draw([(benchmark, report)], arguments.plot)


def _run_suite(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.suite_plot is not None:
        plot.check(arguments.suite_plot)
    device = _bench.choose_device(arguments.suite_device or "auto")
    flags = [f"--device={device.name}"]
    if arguments.suite_threads:
        flags.append(f"--threads={arguments.suite_threads}")

    entries: list[Report] = []
    measured: list[tuple[_Benchmark, Report]] = []
    for line in suite.HOST if device.is_host else suite.GPU:
        own = parser.parse_args([*line.split(), *flags])
        entry = _suite_entry(f"narrowgauge bench {line}", own)
        entries.append(entry)
        if "report" in entry:
            measured.append((own.benchmark, entry["report"]))
            if not arguments.suite_json:
                print(f"$ {entry['command']}", *own.benchmark.lines(entry["report"]), "", sep="\n")
    if not measured:
        raise DeviceError(entries[0]["refusal"])
    if arguments.suite_json:
        print(json.dumps({"benchmarks": entries}, indent=2))
    if arguments.suite_plot is not None:
        _draw(measured, arguments.suite_plot)


def _suite_entry(command: str, arguments: argparse.Namespace) -> Report:
    """One that the device has no room for does not cost the others' results."""
    output.note(command)
    try:
        return {"command": command, "report": arguments.benchmark.measure(arguments)}
    except (DeviceError, MemoryError) as error:
        refusal = str(error) or "out of memory"
        output.note(f"warning: not measured: {refusal}")
        return {"command": command, "refusal": refusal}


def _draw(measured: list[tuple[_Benchmark, Report]], path: Path) -> None:
    charts = [each for benchmark, report in measured for each in benchmark.charts(report)]
    chart.draw(charts, f"On {output.device_label(measured[0][1])}", path)
    output.note(f"wrote {path}")
