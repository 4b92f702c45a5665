"""The measurements behind `narrowgauge bench`."""

import importlib.util

from narrowgauge import _core
from narrowgauge._errors import DeviceError


def choose_device(name: str) -> _core.Device:
    """For "auto", the first GPU if it can be used."""
    if name != "auto":
        return _core.Device.named(name)
    gpu = _core.Device.named("cuda")
    try:
        _core.Hardware.of(gpu)
    except DeviceError:
        return _core.Device.named("cpu")
    return gpu


def default_model(device: _core.Device) -> str:
    return "llama-3.2-1b" if device.is_host else "llama-3.1-8b"


def why_absent(*packages: str) -> str | None:
    """Why a peer that needs these packages cannot run, if it cannot."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    return None
