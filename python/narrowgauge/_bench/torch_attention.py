"""torch's fused attention kernels, as peers."""

import functools
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowgauge import _core
from narrowgauge._bench.torch_timing import Call, seconds_per_call


def backends(device: _core.Device) -> dict[str, SDPBackend]:
    if device.is_host:
        return {"torch": SDPBackend.FLASH_ATTENTION}
    return {
        "torch, cuDNN": SDPBackend.CUDNN_ATTENTION,
        "torch, FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    }


def time(device: _core.Device, case: _core.AttentionCase, backend: SDPBackend) -> float | None:
    """None if the peer lacks the case. Its causal mask suits only whole prompts."""
    if case.new_tokens not in (1, case.keys) or case.ragged or case.codes:
        return None
    where = "cpu" if device.is_host else device.name
    random = functools.partial(torch.randn, device=where, dtype=getattr(torch, case.dtype))
    queries = (case.sequences, case.heads.query, case.new_tokens, case.heads.size)
    keys = (case.sequences, case.heads.key_value, case.keys, case.heads.size)

    def call_on_own_operands() -> Call:
        attend = torch.nn.functional.scaled_dot_product_attention
        cached = random(keys)
        values = cached[..., : case.heads.value_size] if case.latent else random(keys)
        operands = (random(queries), cached, values)
        return functools.partial(attend, *operands, is_causal=case.new_tokens > 1, enable_gqa=True)

    calls = [call_on_own_operands() for _ in range(_core.cold_copies(case.operand_bytes, device))]
    try:
        with sdpa_kernel(backend), warnings.catch_warnings():
            # A back end that declines a case warns of each reason before it raises.
            warnings.simplefilter("ignore")
            return seconds_per_call(calls, device.is_host)
    except RuntimeError:
        return None
