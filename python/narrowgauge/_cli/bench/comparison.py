"""What the benchmarks of single layers share: cases timed beside a floor and torch."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence

from narrowgauge import _bench, _core, _values
from narrowgauge._cli import loading, output
from narrowgauge._cli.bench.chart import Bar, Chart
from narrowgauge._cli.output import Report

# For each subject, the seconds of each case, or None where it lacks the case.
Seconds = Mapping[str, Sequence[float | None]]


def add_peers_flag(parser: argparse.ArgumentParser, peers_help: str) -> None:
    parser.add_argument(
        "--peers", action=argparse.BooleanOptionalAction, default=True, help=peers_help
    )


def add_flags(parser: argparse.ArgumentParser, peers_help: str) -> None:
    add_peers_flag(parser, peers_help)
    loading.add_device_flags(parser)


class Comparison:
    """One run of a command that has those flags."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self.device = _bench.choose_device(arguments.device)
        self.context = _core.Context(self.device, _values.thread_count(arguments.threads))
        self.dtype: str = arguments.dtype or ("float32" if self.device.is_host else "bfloat16")

    def measure(
        self, ours: Sequence[float], floor_bytes: Sequence[int], time_peers: Callable[[], Seconds]
    ) -> Report:
        """Adds the floor and the peers to our seconds. Only `time_peers` may import torch."""
        floor = [_core.read_seconds(self.context, count) for count in floor_bytes]
        seconds: Seconds = {"floor": floor, "narrowgauge": ours}
        absence = _bench.why_absent("torch") if self._arguments.peers else None
        if self._arguments.peers and not absence:
            output.note("timing the peers")
            seconds = {**seconds, **time_peers()}
        return {
            **output.device_fields(self.device, self.context.hardware),
            "dtype": self.dtype,
            "seconds": seconds,
            "missing_peer": absence,
        }


def lines(report: Report, heading: Sequence[str], labels: Sequence[Sequence[str]]) -> Iterator[str]:
    """A table with a row for each case, which starts with its labels."""
    yield f"Microseconds a call on {output.device_label(report)}, in {report['dtype']}."
    yield "The floor is the time to read as many bytes."
    yield ""
    body = [
        (*label, *map(output.microseconds, seconds))
        for label, *seconds in zip(labels, *report["seconds"].values(), strict=True)
    ]
    yield from output.table([(*heading, *report["seconds"]), *body], text_columns=len(heading))
    if report["missing_peer"]:
        yield f"- torch: {report['missing_peer']}"


def chart(report: Report, title: str, labels: Sequence[Sequence[str]]) -> Chart:
    peers = dict(report["seconds"])
    floor, ours = peers.pop("floor"), peers.pop("narrowgauge")
    if report["missing_peer"]:
        peers["torch"] = [None] * len(labels)
    panels = {
        "\n".join(label): {
            "narrowgauge": Bar(ours[index], floor[index]),
            **{name: Bar(seconds[index], is_peer=True) for name, seconds in peers.items()},
        }
        for index, label in enumerate(labels)
    }
    return Chart(f"{title}, {report['dtype']}", panels)
