"""Dense queries, keys and masks, laid out as the rows, pages and bits that the kernels read.

An eager model calls this for each layer and token, and each operation of torch, even a view, costs
the host microseconds. So the common calls use none.
"""

import functools
from typing import NamedTuple

import torch

from narrowgauge import _core
from narrowgauge.torch import _library, _workspaces

MAX_HEADS = 4096
# Tensor cores take only such heads, and their dense rows are aligned.
HEAD_SIZE_STEP = 16

_SMALLEST_PAGE = 16
_PAGE_ALIGNMENT = 256
_ROW_ALIGNMENT = 16
_WORD_BITS = 32
# Times eight bytes of 0 or 1, this has their bits in its top byte.
_GATHERS_BITS = 0x0102040810204080

_Axes = tuple[int, int, int, int]


class Operands(NamedTuple):
    """The first three are `[batch, heads, tokens, a multiple of HEAD_SIZE_STEP]`, and not empty."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    sinks: torch.Tensor | None
    """Dense float32."""


class Bias(NamedTuple):
    """One of the kernels' tables, for queries that are the last tokens among the keys."""

    kind: _core.BiasKind
    table: torch.Tensor


class Rules(NamedTuple):
    scale: float
    softcap: float | None
    is_causal: bool = False
    """Needs as many queries as keys."""
    window: int | None = None
    bias: Bias | None = None


class _Pages(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    tokens: int
    """Of one page."""
    lanes: int = 1
    """How many sequences each item of the batch has become, by its key heads."""
    are_shared: bool = False
    """All sequences lie end to end in one run of pages, and a window shows each its own keys."""


def attend(operands: Operands, rules: Rules, mask: torch.Tensor | None) -> torch.Tensor:
    """The result lies as `empty_result`'s does. A mask is bool, and the same for all heads."""
    query, key, value, sinks = operands
    batch, heads, rows, size = query.shape
    _, key_heads, keys, value_size = value.shape
    device, dtype = query.device, query.dtype
    workspace = _workspaces.on(device).current()
    heads_are_alike = sinks is None and rules.bias is None
    pages = _pages(key, value, may_part=rows == 1 and heads_are_alike, may_share=mask is None)
    lanes = pages.lanes
    sequences, own_heads = batch * lanes, heads // lanes
    queries, query_stride = _query_rows(query, own_heads * size)
    output = workspace.empty(*_result_layout(batch, heads, rows, value_size), dtype)

    call = _core.AttendCall(_library.TYPE_NAMES[dtype], sequences, rows, keys)
    call.set_heads(own_heads, key_heads // lanes, size, value_size)
    call.set_rows(queries.data_ptr(), output.data_ptr(), query_stride, own_heads * value_size)
    call.set_pages(pages.keys.data_ptr(), pages.values.data_ptr(), pages.tokens)
    call.set_score(rules.scale, rules.softcap, 0 if sinks is None else sinks.data_ptr())
    if pages.are_shared:
        call.share_pages()
    elif rules.is_causal:
        call.set_causal(rules.window)
    if rules.bias:
        call.set_bias(rules.bias.kind, rules.bias.table.data_ptr())
    if mask is not None:
        bits = _bit_rows(mask, batch, lanes, keys)
        call.set_bits(bits.data_ptr(), bits.shape[2] > 1)

    make_tables = _recent_tables if workspace.may_keep_tensors else _Tables
    tables = make_tables(device, sequences, rows, call.pages, call.cached_keys, call.cached_step)
    call.set_tables(*tables.addresses)
    with workspace as context:
        call.run(context)
    return output


def empty_result(query: torch.Tensor, size: int) -> torch.Tensor:
    """`[batch, heads, tokens, size]`, whose memory is `[batch, tokens, heads, size]`."""
    batch, heads, rows, _ = query.shape
    return query.new_empty_strided(*_result_layout(batch, heads, rows, size))


def _result_layout(batch: int, heads: int, rows: int, size: int) -> tuple[_Axes, _Axes]:
    return (batch, heads, rows, size), (rows * heads * size, size, heads * size, 1)


class _Tables:
    """Those of a batch whose sequences each bring `rows` queries, and whose pages are in order."""

    def __init__(
        self, device: torch.device, sequences: int, rows: int, pages: int, cached: int, step: int
    ) -> None:
        """Each sequence has `step` more cached keys than the one before."""
        count_up = functools.partial(torch.arange, dtype=torch.int32, device=device)
        counts = count_up(max(pages, sequences * rows) + 1)
        first_token = counts if rows == 1 else count_up(0, sequences * rows + 1, rows)
        sequence_of = counts if rows == 1 else counts // rows
        if step:
            lengths = count_up(cached, cached + sequences * step, step)
        else:
            lengths = counts.new_full((sequences,), cached)
        self._tensors = (first_token, lengths, sequence_of, counts)
        self.addresses = [each.data_ptr() for each in self._tensors]


# All layers of a step need the same few.
_recent_tables = functools.lru_cache(maxsize=8)(_Tables)


def _pages(key: torch.Tensor, value: torch.Tensor, *, may_part: bool, may_share: bool) -> _Pages:
    """A dense tensor is pages as it lies if a head fills one, or if a sequence has one head."""
    batch, heads, keys, _ = key.shape
    if _is_dense_and_aligned(key) and _is_dense_and_aligned(value):
        tokens = _largest_page(keys)
        if tokens >= _SMALLEST_PAGE and (heads == 1 or tokens == keys):
            return _Pages(key, value, tokens)
        if tokens >= _SMALLEST_PAGE and may_part:
            return _Pages(key, value, tokens, lanes=heads)
        tokens = _largest_page(batch * heads * keys)
        if tokens >= _SMALLEST_PAGE and may_part and may_share:
            return _Pages(key, value, tokens, lanes=heads, are_shared=True)

    tokens = max(_SMALLEST_PAGE, 1 << (keys - 1).bit_length())
    return _Pages(_copy_to_pages(key, tokens), _copy_to_pages(value, tokens), tokens)


def _largest_page(tokens: int) -> int:
    """The largest power of two that divides them."""
    return tokens & -tokens


def _is_dense_and_aligned(tensor: torch.Tensor) -> bool:
    # The CPU's kernels take any address, and torch aligns less there.
    is_aligned = tensor.is_cpu or tensor.data_ptr() % _PAGE_ALIGNMENT == 0
    return bool(is_aligned and tensor.is_contiguous())


def _copy_to_pages(tensor: torch.Tensor, page_tokens: int) -> torch.Tensor:
    batch, heads, tokens, size = tensor.shape
    pages = tensor.new_empty(batch, heads, page_tokens, size)
    return pages.as_strided((batch, heads, tokens, size), pages.stride()).copy_(tensor)


def _query_rows(query: torch.Tensor, columns: int) -> tuple[torch.Tensor, int]:
    """Memory that holds aligned rows of so many columns, token by token, and their stride."""
    if query.shape[2] == 1 and query.is_contiguous() and query.data_ptr() % _ROW_ALIGNMENT == 0:
        return query, columns
    matrix = query.transpose(1, 2).reshape(-1, columns)
    row_stride, column_stride = matrix.stride()
    is_aligned = (matrix.data_ptr() | row_stride * matrix.element_size()) % _ROW_ALIGNMENT == 0
    if is_aligned and column_stride == 1 and row_stride >= columns:
        return matrix, row_stride
    return matrix.clone(memory_format=torch.contiguous_format), columns


def _bit_rows(mask: torch.Tensor, batch: int, lanes: int, keys: int) -> torch.Tensor:
    """Dense `[batch, lanes, 1 or queries, bytes]`, in whole words and lowest bit first."""
    items, _, rows, columns = mask.shape
    padding = -keys % _WORD_BITS
    flags = mask if columns == keys else mask.expand(-1, -1, -1, keys)
    if padding or not flags.is_contiguous() or flags.storage_offset() or flags.data_ptr() % 8:
        flags = torch.constant_pad_nd(flags, (0, padding))
    gathered = flags.reshape(-1).view(torch.int64) * _GATHERS_BITS

    row_stride = keys + padding
    top_bytes = gathered.view(torch.uint8).as_strided(
        (batch, lanes, rows, row_stride // 8),
        (rows * row_stride if items > 1 else 0, 0, row_stride, 8),
        storage_offset=7,
    )
    return top_bytes.contiguous()
