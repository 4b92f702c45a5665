"""Splits a model among torchrun's processes, and checks it against the whole model.

torchrun --nproc-per-node 2 examples/parallel.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import sys

import numpy as np

import narrowgauge

PROMPT = "Why is the sky blue?"


def main(name: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    # Every rank makes the same calls, and gets the same results.
    model = narrowgauge.load(name, dtype="float32", tensor_parallel=ranks)
    logits = model.logits(PROMPT)
    text = model.generate(PROMPT, max_tokens=32, temperature=0.7)

    if rank == 0:
        expected = narrowgauge.load(name, dtype="float32", device=model.device).logits(PROMPT)
        error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
        if not error < 1e-4:
            sys.exit(f"the logits are off by {error:.1e}")
        print(f"{ranks} ranks agree with one process to {error:.1e}")
        print(text)


if __name__ == "__main__":
    main(sys.argv[1])
