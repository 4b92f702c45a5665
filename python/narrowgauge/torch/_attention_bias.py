"""Attention under any additive bias.

The kernels' tables of biases are for each head, not for each sequence, and square. So sequences
become further heads, and a call is cut into pieces whose tables stay small.
"""

import itertools
import math

import torch

from narrowgauge import _core
from narrowgauge.torch import _attention_pages
from narrowgauge.torch._attention_pages import MAX_HEADS, Bias, Operands, Rules

# It hides a key as well as minus infinity does, and keeps the kernels' exponents finite.
_LOWEST_BIAS = -(2.0**20)
_TABLE_NUMBERS = 2**26
# Fewer keys are padded, so that a square has room for so many queries.
_LEAST_SIDE = 256


def attend(operands: Operands, rules: Rules, mask: torch.Tensor) -> torch.Tensor:
    """The result lies as `empty_result`'s does. `mask` has four axes, and broadcasts."""
    query, key, value, sinks = operands
    batch, heads, rows, _ = query.shape
    _, key_heads, keys, value_size = value.shape
    group = heads // key_heads
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    bias = mask.expand(batch, heads, rows, keys)

    side = max(keys, min(rows, _LEAST_SIDE))
    real_keys = None
    if side > keys:
        key, value = (torch.nn.functional.pad(x, (0, 0, 0, side - keys)) for x in (key, value))
        real_keys = torch.arange(side, device=query.device).view(1, 1, 1, side) < keys

    row_step, lanes = _piece(rows, side, group)
    output = _attention_pages.empty_result(query, value_size)
    for items, key_span, row_span in itertools.product(
        _spans(batch, max(1, lanes // key_heads)), _spans(key_heads, lanes), _spans(rows, row_step)
    ):
        head_span = slice(key_span.start * group, key_span.stop * group)
        count = items.stop - items.start
        piece = Operands(
            query=_as_heads(query[items, head_span, row_span]),
            key=_as_heads(key[items, key_span]),
            value=_as_heads(value[items, key_span]),
            sinks=None if sinks is None else sinks[head_span].repeat(count),
        )
        table = _table(bias[items, head_span, row_span], side)
        result = _attention_pages.attend(piece, rules._replace(bias=table), real_keys)
        output[items, head_span, row_span] = result[0].unflatten(0, (count, -1))

    sees_nothing = mask.amax(-1, keepdim=True) == -math.inf
    return output.masked_fill_(sees_nothing, 0)


def _piece(rows: int, side: int, group: int) -> tuple[int, int]:
    """How many queries of a sequence, and how many key heads, one launch takes."""
    square = group * side * side
    # A single query needs no square, which is worth a launch each if most of a large one is unused.
    one_by_one = rows == 1 or square >= 2**31 or (square > _TABLE_NUMBERS and side > 8 * rows)
    numbers = group * (2 * side + 1) if one_by_one else square
    lanes = max(1, min(MAX_HEADS // group, _TABLE_NUMBERS // numbers))
    return 1 if one_by_one else side, lanes


def _spans(count: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def _as_heads(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, 1)[None]


def _table(bias: torch.Tensor, side: int) -> Bias:
    items, heads, rows, keys = bias.shape
    if rows == 1:
        # The query is the last token, so key j lies at the distance j + 1 - side.
        table = bias.new_zeros(items, heads, 1, 2 * side + 1, dtype=torch.float32)
        kind, used = _core.BiasKind.by_distance, table[..., 1 : 1 + keys]
    else:
        table = bias.new_empty(items, heads, side, side, dtype=torch.float32)
        table[:, :, -rows:, keys:] = 0
        kind, used = _core.BiasKind.by_pair, table[:, :, -rows:, :keys]
    used.copy_(bias).clamp_(min=_LOWEST_BIAS)
    return Bias(kind, table)
