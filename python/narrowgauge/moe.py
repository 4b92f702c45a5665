"""What a `Moe` and its adapters are built from, and what they give back."""

from narrowgauge._moe import Kernels, Routes
from narrowgauge._moe_options import ClampedGate, Experts, LowRank, Router, Routing

__all__ = ["ClampedGate", "Experts", "Kernels", "LowRank", "Router", "Routes", "Routing"]
