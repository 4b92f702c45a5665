"""`torch.ops.narrowgauge.attention`: the arguments of `scaled_dot_product_attention`, and more.

Nothing here reads a tensor's values on the host, so a call can be captured in a CUDA graph.
"""

import math
from typing import Any

import torch

from narrowgauge._errors import InvalidArgument
from narrowgauge.torch import _attention_bias, _attention_pages, _library
from narrowgauge.torch._attention_pages import (
    HEAD_SIZE_STEP,
    MAX_HEADS,
    Operands,
    Rules,
    empty_result,
)

MAX_HEAD_SIZE = 256
_SINGLE = torch.finfo(torch.float32)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """The operation, but past the dispatcher if that has nothing to do."""
    if _library.is_plain_call(query, key, value, attn_mask, sinks):
        return _attention(query, key, value, attn_mask, sinks, **options)
    return torch.ops.narrowgauge.attention.default(query, key, value, attn_mask, sinks, **options)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    _check_tensors(query, key, value, attn_mask, sinks)
    _check_options(is_causal, scale, window, softcap)
    _, _, rows, size = query.shape
    _, _, keys, value_size = value.shape
    if query.numel() == 0 or keys == 0:
        return empty_result(query, value_size).zero_()

    mask = None if attn_mask is None else _without_repeats(attn_mask)
    if is_causal and keys > rows:
        key, value, keys = key[:, :, :rows], value[:, :, :rows], rows
        mask = None if mask is None else mask[..., :rows]
    if size < value_size or size % HEAD_SIZE_STEP:
        query, key = (_widened(each, max(size, value_size)) for each in (query, key))
    if value_size % HEAD_SIZE_STEP:
        value = _widened(value, value_size)

    needs_bias = mask is not None and (mask.dtype != torch.bool or mask.shape[1] > 1)
    if is_causal and (needs_bias or rows > keys):
        mask = _within(mask, _causal_pattern(rows, keys, window, query.device))
        is_causal, window = False, None

    operands = Operands(query, key, value, None if sinks is None else sinks.float().contiguous())
    rules = Rules(
        scale=size**-0.5 if scale is None else scale,
        softcap=softcap,
        is_causal=is_causal,
        window=window if window is not None and window < keys else None,
    )
    attend = _attention_bias.attend if needs_bias else _attention_pages.attend
    output = attend(operands, rules, mask)
    if value_size % HEAD_SIZE_STEP:
        return empty_result(query, value_size).copy_(output[..., :value_size])
    return output


def _fake_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *others: Any, **_options: Any
) -> torch.Tensor:
    _check_tensors(query, key, value, *others)
    return empty_result(query, value.shape[3])


def _widened(heads: torch.Tensor, least_size: int) -> torch.Tensor:
    """With zeros, to a size that the kernels take."""
    size = least_size + -least_size % HEAD_SIZE_STEP
    return torch.nn.functional.pad(heads, (0, size - heads.shape[3]))


def _without_repeats(mask: torch.Tensor) -> torch.Tensor:
    """With four axes, of which those that were expanded have one index again."""
    if mask.dim() == 4 and all(mask.stride()):
        return mask
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]


def _causal_pattern(rows: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    pattern = torch.ones(1, 1, rows, keys, dtype=torch.bool, device=device).tril_()
    return pattern if window is None else pattern.triu_(1 - min(window, rows))


def _within(mask: torch.Tensor | None, pattern: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return pattern
    return mask & pattern if mask.dtype == torch.bool else mask.where(pattern, -math.inf)


def _check_tensors(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    _library.check_float("attention: the query", query)
    if not query.dtype == key.dtype == value.dtype:
        raise InvalidArgument(
            "attention: the query, key and value must have one type, but are "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    device = query.device
    for name, tensor in (("key", key), ("value", value), ("mask", mask), ("sinks", sinks)):
        if tensor is not None and tensor.device != device:
            _library.check_device(f"attention: the {name}", tensor, "the query", device)
    if rule := _broken_rule(query.shape, key.shape, value.shape):
        raise InvalidArgument(
            f"attention: {rule}, but the query, key and value are "
            f"{list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    if mask is not None:
        _check_mask(mask, [*query.shape[:3], key.shape[2]])
    if sinks is not None:
        _library.check_float("attention: the sinks", sinks)
        if sinks.shape != query.shape[1:2]:
            raise InvalidArgument(
                f"attention: the sinks must be [{query.shape[1]}], but are {list(sinks.shape)}"
            )


def _broken_rule(query: torch.Size, key: torch.Size, value: torch.Size) -> str | None:
    if not len(query) == len(key) == len(value) == 4:
        return "each tensor must be [batch, heads, tokens, size]"
    if query[0] != key[0] or query[3] != key[3]:
        return "the query and key must agree in batch and size"
    if key[0] != value[0] or key[1] != value[1] or key[2] != value[2]:
        return "the key and value must agree in all but size"
    if not 1 <= key[1] <= query[1] <= MAX_HEADS or query[1] % key[1] != 0:
        return f"the key's heads must divide the query's, which are at most {MAX_HEADS}"
    if not (1 <= query[3] <= MAX_HEAD_SIZE and 1 <= value[3] <= MAX_HEAD_SIZE):
        return f"a head's size must be 1 to {MAX_HEAD_SIZE}"
    return None


def _check_mask(mask: torch.Tensor, scores: list[int]) -> None:
    if mask.dtype != torch.bool and mask.dtype not in _library.TYPE_NAMES:
        raise InvalidArgument(
            f"attention: the mask must be bool, float32, float16 or bfloat16, but is {mask.dtype}"
        )
    extents = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.dim() > 4 or any(own != full and own != 1 for own, full in extents):
        raise InvalidArgument(
            f"attention: the mask must broadcast to {scores}, but is {list(mask.shape)}"
        )


def _check_options(
    is_causal: bool, scale: float | None, window: int | None, softcap: float | None
) -> None:
    for name, number in (("scale", scale), ("softcap", softcap)):
        if number is not None and not _SINGLE.tiny <= number <= _SINGLE.max:
            raise InvalidArgument(f"attention: {name} must be positive and finite, but is {number}")
    if window is not None and (window < 1 or not is_causal):
        raise InvalidArgument(
            f"attention: a window must be 1 or more and needs is_causal, but window is {window} "
            f"and is_causal is {is_causal}"
        )


_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, Tensor? sinks=None, "
    "*, bool is_causal=False, float? scale=None, int? window=None, float? softcap=None) -> Tensor",
    _attention,
    _fake_attention,
    autocasts=3,
)
