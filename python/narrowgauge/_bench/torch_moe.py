"""A mixture of experts on `torch._grouped_mm`, as a peer."""

import functools
import math

import torch
from torch.nn import functional

from narrowgauge import _core
from narrowgauge._bench.torch_timing import seconds_per_call

NAME = "torch _grouped_mm"
_MIN_HOST_TOKENS = 1024


def mixture(
    x: torch.Tensor, router: torch.Tensor, up: torch.Tensor, down: torch.Tensor, top_k: int
) -> torch.Tensor:
    """SwiGLU experts, `[E, 2F, H]` and `[E, H, F]`. The host never learns the routes."""
    logits, ids = functional.linear(x, router).float().topk(top_k)
    row_experts, row_slots = ids.flatten().sort()
    experts = torch.arange(len(router), device=x.device)
    ends = torch.searchsorted(row_experts, experts, right=True, out_int32=True)

    gate, linear = torch._grouped_mm(x[row_slots // top_k], up.mT, offs=ends).chunk(2, dim=-1)
    rows = torch._grouped_mm(functional.silu(gate) * linear, down.mT, offs=ends)
    slots = torch.empty_like(rows).index_copy_(0, row_slots, rows).view(len(x), top_k, -1)
    return torch.bmm(logits.softmax(-1).to(x.dtype)[:, None], slots)[:, 0]


def time(device: _core.Device, case: _core.MoeCase, tokens: int, threads: int) -> float | None:
    """In the case's type, whatever its scheme. None if the peer lacks the case."""
    if device.is_host:
        torch.set_num_threads(threads)
    elif torch.cuda.is_available():
        torch.cuda.set_device(device.index)
    else:
        return None
    where = "cpu" if device.is_host else device.name
    random = functools.partial(torch.randn, device=where, dtype=getattr(torch, case.dtype))
    hidden, inner = case.hidden_size, case.inner_size
    router = random(case.experts, hidden)
    up, down = random(2 * inner, hidden) / hidden**0.5, random(hidden, inner) / inner**0.5

    def own_experts() -> tuple[torch.Tensor, torch.Tensor]:
        return up.repeat(case.experts, 1, 1), down.repeat(case.experts, 1, 1)

    count = case.cold_layers(tokens, up.nbytes + down.nbytes, device)
    # On the host each turn has other routes, as ours has.
    turns = math.ceil(_MIN_HOST_TOKENS / tokens / count) if device.is_host else 1
    try:
        layers = [own_experts() for _ in range(count)]
        calls = [
            functools.partial(mixture, random(tokens, hidden), router, *experts, case.top_k)
            for experts in layers * turns
        ]
        return seconds_per_call(calls, device.is_host)
    except RuntimeError:
        return None
