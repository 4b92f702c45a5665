"""The fused norm as torch.compile makes it, as a peer."""

import functools
from typing import Any

import torch

from narrowgauge import _core
from narrowgauge._bench.torch_timing import seconds_per_call


def _add_norm_quantize(x: Any, residual: Any, weight: Any) -> tuple[Any, Any, Any]:
    total = x + residual
    normed = torch.nn.functional.rms_norm(total.float(), weight.shape, weight.float())
    scales = normed.abs().amax(dim=-1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (normed / scales).to(torch.float8_e4m3fn), scales, total


def time(device: _core.Device, shape: tuple[int, int], dtype: str) -> float:
    where = "cpu" if device.is_host else device.name
    random = functools.partial(torch.randn, device=where, dtype=getattr(torch, dtype))
    fused, weight = torch.compile(_add_norm_quantize, dynamic=False), random(shape[1])
    copies = _core.cold_copies(2 * weight.nbytes * shape[0], device)
    calls = [functools.partial(fused, random(shape), random(shape), weight) for _ in range(copies)]
    return seconds_per_call(calls, device.is_host)
