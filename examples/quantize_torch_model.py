"""Quantizes a PyTorch model in place, saves it, and loads it into another."""

import tempfile
from pathlib import Path

import torch

import narrowgauge.torch

device = "cuda" if torch.cuda.is_available() else "cpu"


def build() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(256, 1024),
        torch.nn.GELU(),
        torch.nn.Linear(1024, 256),
        torch.nn.LayerNorm(256),
        torch.nn.Linear(256, 10),
    ).to(device)


torch.manual_seed(0)
model, x = build(), torch.randn(8, 256, device=device)
with torch.inference_mode():
    exact = model(x)

swaps = narrowgauge.torch.quantize_(model, "w8a16", skip="4")
with torch.inference_mode():
    error = float((model(x) - exact).norm() / exact.norm())
print(model)
print(f"swapped {swaps.swapped}, kept {swaps.kept}; the output moved by {error:.2%}")

restored = build()
narrowgauge.torch.quantize_(restored, "w8a16", skip="4")
with tempfile.TemporaryDirectory() as folder:
    torch.save(model.state_dict(), Path(folder) / "model.pt")
    restored.load_state_dict(torch.load(Path(folder) / "model.pt", weights_only=True))
