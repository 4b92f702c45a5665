"""Quantized layers for PyTorch. Importing this defines `torch.ops.narrowgauge`."""

from narrowgauge.torch import _activations, _attention  # noqa: F401
from narrowgauge.torch._linear import Linear
from narrowgauge.torch._moe import Moe
from narrowgauge.torch._swap import Swaps, quantize_

__all__ = ["Linear", "Moe", "Swaps", "quantize_"]
