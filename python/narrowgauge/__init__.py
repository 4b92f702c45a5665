"""Transformer layers and models in low precision, on a CPU or an NVIDIA GPU."""

from narrowgauge import _nvrtc
from narrowgauge._core import __version__
from narrowgauge._errors import CheckpointError, DeviceError, Error, InvalidArgument
from narrowgauge._generation import Generation
from narrowgauge._linear import KernelChoice, Linear, QuantizedWeight, quantize
from narrowgauge._model import Model, load

__all__ = [
    "CheckpointError",
    "DeviceError",
    "Error",
    "Generation",
    "InvalidArgument",
    "KernelChoice",
    "Linear",
    "Model",
    "QuantizedWeight",
    "__version__",
    "load",
    "quantize",
]

_nvrtc.use_wheel()
