"""What the commands print. Results go to stdout, and everything else to stderr."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from narrowgauge import _core

Report = dict[str, Any]


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def print_report(
    report: Report, arguments: argparse.Namespace, lines: Callable[[Report], Iterable[str]]
) -> None:
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(lines(report)))


def table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The first `text_columns` are aligned to the left, and the rest, as numbers, to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = (
            cell.ljust(widths[index]) if index < text_columns else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        )
        return "  ".join(cells).rstrip()

    return [line(row) for row in rows]


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def device_label(device: _core.Device, hardware: _core.Hardware) -> str:
    if not device.is_host:
        return f"{device.name} ({hardware.name})"
    threads = "1 thread" if hardware.processors == 1 else f"{hardware.processors} threads"
    return f"{device.name} ({hardware.name}, {threads})"
