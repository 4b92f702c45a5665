"""What the commands print. Results go to stdout, and everything else to stderr."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from narrowgauge import _core
from narrowgauge._scheme import Scheme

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


def hardware_fields(device: _core.Device, hardware: _core.Hardware) -> Report:
    if device.is_host:
        return {"instruction_set": hardware.name, "threads": hardware.processors}
    return {
        "name": hardware.name,
        "compute_capability": hardware.compute_capability,
        "multiprocessors": hardware.processors,
    }


def device_fields(device: _core.Device, hardware: _core.Hardware) -> Report:
    return {"device": device.name, "hardware": hardware_fields(device, hardware)}


def device_label(report: Report) -> str:
    """Of a report that has the `device_fields`."""
    device, hardware = report["device"], report["hardware"]
    if "threads" not in hardware:
        return f"{device} ({hardware['name']})"
    threads = "1 thread" if hardware["threads"] == 1 else f"{hardware['threads']} threads"
    return f"{device} ({hardware['instruction_set']}, {threads})"


def scheme_fields(scheme: _core.Scheme) -> Report:
    """What a scheme's description stands for."""
    return dataclasses.asdict(Scheme._of(scheme))
