"""Prints what fast math costs on a device, as the table of formats.md."""

import argparse

import ml_dtypes
import numpy as np

import narrowgauge
from narrowgauge import _core

ROWS, OUTPUTS, INPUTS = 256, 512, 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", help="cpu or cuda")
    device = parser.parse_args().device

    random = np.random.default_rng(0)
    matrix = random.standard_normal((OUTPUTS, INPUTS), np.float32)
    x = random.standard_normal((ROWS, INPUTS), np.float32).astype(ml_dtypes.bfloat16)
    cases = [(scheme, False) for scheme in _core.Scheme.names()]
    cases += [(scheme, True) for scheme in ("mxfp8", "mxfp4", "nvfp4")]

    print("| Scheme | Error, exact | Error, fast | Fast against exact |")
    print("|---|---|---|---|")
    for scheme, weight_only in cases:
        weight = narrowgauge.quantize(matrix, scheme, weight_only=weight_only)
        exact, fast = (
            narrowgauge.Linear(weight, device=device, math=math)(x, "float32").astype(np.float64)
            for math in ("exact", "fast")
        )
        if np.array_equal(exact, fast):
            continue
        truth = x.astype(np.float64) @ weight.dequantize().astype(np.float64).T
        differences = (exact - truth, fast - truth, fast - exact)
        cells = (f"{np.linalg.norm(each) / np.linalg.norm(truth):.1e}" for each in differences)
        print(f"| `{scheme}`{', weight-only' if weight_only else ''} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
