"""What the commands print. Results go to stdout, and everything else to stderr."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from narrowgauge import _core
from narrowgauge._kv_cache import CODES, codes_name
from narrowgauge._scheme import Scheme

Report = dict[str, Any]


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        yield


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


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.1f}"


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


def cache_fields(model: _core.ModelDescription) -> Report:
    layers = model.cache_layers
    return {
        "kv_cache": codes_name(layers[0].codes) or model.dtype,
        "cache_bytes_per_token": model.cache_bytes_per_token,
        "cache_windows": [layer.window for layer in layers],
        "calibrated_cache_layers": sum(bool(layer.key_scales) for layer in layers),
        "checkpoint_cache_scales": codes_name(model.checkpoint_cache_codes),
    }


def cache_label(report: Report) -> str:
    """Of a report that has the `cache_fields`."""
    kind, stored = report["kv_cache"], report["checkpoint_cache_scales"]
    layers, calibrated = len(report["cache_windows"]), report["calibrated_cache_layers"]
    clauses = [f"{kind}, {size(report['cache_bytes_per_token'])} a token"]
    if calibrated:
        where = "" if calibrated == layers else f" in {calibrated} of {layers} layers"
        clauses.append(f"the checkpoint's scales{where}")
    elif kind in CODES:
        clauses.append("scales for each token and head")
    if stored not in (None, kind):
        clauses.append(f"the checkpoint's scales are for --kv-cache {stored}")
    if windows := [window for window in report["cache_windows"] if window]:
        clauses.append(f"{len(windows)} of {layers} layers keep only a window of {max(windows)}")
    return "; ".join(clauses)


def scheme_fields(scheme: _core.Scheme) -> Report:
    """What a scheme's description stands for."""
    return dataclasses.asdict(Scheme._of(scheme))
