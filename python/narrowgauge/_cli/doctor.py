"""Show the CPU, the GPUs, their driver and compiler, and the kernel cache."""

import argparse
import platform
from collections.abc import Callable, Iterator

from narrowgauge import _core
from narrowgauge._cli import output
from narrowgauge._cli.output import Report
from narrowgauge._errors import DeviceError


def configure(parser: argparse.ArgumentParser) -> None:
    output.add_json_flag(parser)
    parser.set_defaults(command=_doctor)


def _doctor(arguments: argparse.Namespace) -> None:
    driver = _probe(_driver)
    report = {
        "version": _core.__version__,
        "python": platform.python_version(),
        "cpu": _hardware("cpu"),
        "driver": driver,
        "gpus": [_probe(_hardware, f"cuda:{index}") for index in range(driver.get("devices", 0))],
        "nvrtc": _probe(_nvrtc),
        "cache": _cache(),
    }
    output.print_report(report, arguments, _lines)


def _probe(examine: Callable[..., Report], *arguments: str) -> Report:
    """What is missing is a finding, not a failure."""
    try:
        return examine(*arguments)
    except DeviceError as error:
        return {"error": str(error)}


def _hardware(name: str) -> Report:
    device = _core.Device.named(name)
    return output.hardware_fields(device, _core.Hardware.of(device))


def _driver() -> Report:
    return {"cuda": _core.cuda_driver_version(), "devices": _core.cuda_device_count()}


def _nvrtc() -> Report:
    return {"version": _core.nvrtc_version(), "path": str(_core.nvrtc_path())}


def _cache() -> Report:
    cache = _core.cache_status()
    if cache.folder is None:
        return {"error": "no folder is set, so compiled kernels are not kept"}
    return {
        "folder": str(cache.folder),
        "kernels": cache.entries,
        "bytes": cache.bytes,
        "writable": cache.writable,
    }


def _lines(report: Report) -> Iterator[str]:
    def text(finding: Report, template: str) -> str:
        return str(finding.get("error") or template.format(**finding))

    access = "writable" if report["cache"].get("writable") else "read-only"
    gpu = "{name}, sm_{compute_capability}, {multiprocessors} multiprocessors"
    rows = [
        ("narrowgauge", text(report, "{version}, on Python {python}")),
        ("cpu", text(report["cpu"], "{instruction_set}, {threads} threads")),
        ("driver", text(report["driver"], "CUDA {cuda}; GPUs: {devices}")),
        *((f"cuda:{index}", text(found, gpu)) for index, found in enumerate(report["gpus"])),
        ("nvrtc", text(report["nvrtc"], "{version}, at {path}")),
        ("cache", text(report["cache"], "{folder}, " + access + ", {kernels} kernels")),
    ]
    yield from output.table(rows, text_columns=2)
