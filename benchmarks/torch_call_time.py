"""Times what one eager call of a linear layer or of attention costs the host, beside torch's own.

On a GPU, the calls of a round are only queued, and the device is awaited off the clock. On a CPU
the host also does the arithmetic, so the operands are tiny and run on one thread.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import narrowgauge.torch
from narrowgauge.torch._attention import attention

# Few enough that a GPU's queue of launches never fills.
CALLS = 50
KEY_HEADS = 8

Calls = dict[str, Callable[[], torch.Tensor]]


def linear_calls(device: torch.device, scheme: str, rows: int) -> Calls:
    on_cpu = device.type == "cpu"
    n, k, dtype = (32, 128, torch.float32) if on_cpu else (4096, 4096, torch.bfloat16)
    theirs = torch.nn.Linear(k, n, bias=False, device=device, dtype=dtype)
    ours: Any = narrowgauge.torch.Linear(narrowgauge.quantize(theirs.weight, scheme), device=device)
    x = torch.randn(rows, k, device=device, dtype=dtype)
    return {
        "narrowgauge.torch.Linear": partial(ours, x),
        "torch.ops.narrowgauge.linear": partial(torch.ops.narrowgauge.linear, x, ours.handle, n),
        "torch.nn.Linear": partial(theirs, x),
    }


def attention_calls(device: torch.device, batch: int) -> Calls:
    """One query a sequence. At batch 1, a cache of 6 keys is read in place and one of 5 copied."""
    on_cpu = device.type == "cpu"
    heads, size, dtype = (KEY_HEADS, 16, torch.float32) if on_cpu else (32, 128, torch.bfloat16)
    randn = partial(torch.randn, device=device, dtype=dtype)
    query = randn(batch, heads, 1, size)
    even, odd = (randn(batch, KEY_HEADS, keys, size) for keys in (6, 5))
    mask = randn(batch, 1, 1, 5) > -1
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    return {
        "attention, 6 keys": partial(attention, query, even, even),
        "attention, 5 keys": partial(attention, query, odd, odd),
        "attention, 5 keys and a mask": partial(attention, query, odd, odd, mask),
        "torch.ops.narrowgauge.attention, 6 keys": partial(
            torch.ops.narrowgauge.attention, query, even, even
        ),
        "scaled_dot_product_attention, 6 keys": partial(theirs, query, even, even),
        "scaled_dot_product_attention, 5 keys and a mask": partial(theirs, query, odd, odd, mask),
    }


def one_round(call: Callable[[], torch.Tensor], device: torch.device) -> float:
    """Microseconds a call, after a first one that finds the device idle and the caches cold."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    call()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--rows", type=int, default=1, help="and sequences, for attention")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    device = options.device
    calls = linear_calls(device, options.scheme, options.rows)
    calls |= attention_calls(device, options.rows)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        # The calls take turns, so that all meet the same noise. The first round warms them up.
        rounds = [
            [one_round(call, device) for call in calls.values()] for _ in range(options.rounds + 1)
        ]
    torch.set_num_threads(threads)
    results = {
        name: {"least": min(times), "median": statistics.median(times)}
        for name, times in zip(calls, zip(*rounds[1:], strict=True), strict=True)
    }

    if options.json:
        print(json.dumps({"rows": options.rows, "microseconds": results}))
        return
    title = f"µs a call: {options.scheme}, --rows {options.rows}, {device}"
    print(f"{title:50}{'least':>8}{'median':>8}")
    for name, result in results.items():
        print(f"{name:50}{result['least']:8.1f}{result['median']:8.1f}")


if __name__ == "__main__":
    main()
