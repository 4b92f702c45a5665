"""The sequences that the rows of a call of attention belong to."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from narrowgauge import _arrays, _contexts, _core, _kv_cache, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._kv_cache import KvCache
from narrowgauge.distributed import Group

# Words of bits may come as int32, which every array library has.
_WORDS = range(-(2**31), 2**32)
FLAGS = range(2)


class AttentionBatch:
    """The sequences of one step. It serves every layer, until its cache next changes.

    It is made by `appending`, `reading` or `uncached`, from a list in which a plain number stands
    for a `Sequence` of so many tokens. If that fails, every sequence holds what it held.

    Rows are packed: the sequences' tokens follow each other. With `padded_tokens` they are
    `[sequences, padded_tokens]`, and each sequence's tokens come first in its part.

    With `context_ranks`, the layers' `Parallel.context`, every rank makes the whole batch, and its
    calls take and give only `own_rows`.
    """

    @dataclasses.dataclass(frozen=True, eq=False)
    class Sequence:
        """Its keys are its cached tokens and then, unless the batch only reads, its new ones."""

        tokens: int
        """New tokens, perhaps none."""
        _: dataclasses.KW_ONLY
        index: int | None = None
        """Its number in the cache. By default, its place in the batch."""
        planned_length: int = 0
        """Dynamic RoPE and LongRoPE take this for its length, if it is more than the real one."""
        positions: Any = None
        """`[tokens]` or `[axes, tokens]` for the rotation. By default, the tokens' indices."""
        prefix_length: int = 0
        """For a prefix mask: so many first keys are seen by every token."""
        key_mask: Any = None
        """`[keys]`. A zero hides its key, as padding."""
        mask: Any = None
        """`[tokens, keys]`. A zero hides its key from its token."""
        packed_mask: Any = None
        """The same as `[tokens, ceil(keys / 32)]`, with key j at bit `j % 32` of word `j // 32`."""
        parents: Any = None
        """`[tokens]`, for a draft tree: an earlier new token, or -1 to follow the cached ones."""
        vision: Any = None
        """`[tokens]`. Where it is set, a layer that has projections for vision uses those."""
        pages: Any = None
        """In place of `index`, if the caller hands out the cache's pages."""
        cached: int = 0
        """The tokens that `pages` hold before the new ones."""

    def __init__(self, batch: _core.AttentionBatch, padding: int | None = None) -> None:
        if not isinstance(batch, _core.AttentionBatch):
            raise InvalidArgument("use AttentionBatch.appending, reading or uncached to make one")
        self._batch = batch
        self._padded_tokens = padding

    @classmethod
    def appending(
        cls,
        cache: KvCache,
        sequences: Iterable[Sequence | int],
        *,
        padded_tokens: int | None = None,
        context_ranks: Group | None = None,
    ) -> AttentionBatch:
        """Lengthens the cache's sequences, for every layer to store the new keys and values."""
        native = _kv_cache.unwrap(cache)
        context = _contexts.current(native.device)
        entries, options = _native_sequences(sequences), _options(padded_tokens, context_ranks)
        return cls(_core.AttentionBatch.appending(context, native, entries, options), padded_tokens)

    @classmethod
    def reading(
        cls,
        cache: KvCache,
        sequences: Iterable[Sequence | int],
        *,
        padded_tokens: int | None = None,
        context_ranks: Group | None = None,
    ) -> AttentionBatch:
        """For cross attention: the new tokens are only queries. Beams may name one sequence."""
        native = _kv_cache.unwrap(cache)
        context = _contexts.current(native.device)
        entries, options = _native_sequences(sequences), _options(padded_tokens, context_ranks)
        return cls(_core.AttentionBatch.reading(context, native, entries, options), padded_tokens)

    @classmethod
    def uncached(
        cls,
        sequences: Iterable[Sequence | int],
        *,
        device: str = "cpu",
        padded_tokens: int | None = None,
        context_ranks: Group | None = None,
    ) -> AttentionBatch:
        """For encoders: the new tokens are the only keys, and are not kept."""
        context = _contexts.current(_core.Device.named(str(device)))
        entries, options = _native_sequences(sequences), _options(padded_tokens, context_ranks)
        return cls(_core.AttentionBatch.uncached(context, entries, options), padded_tokens)

    @property
    def device(self) -> str:
        return self._batch.device.name

    @property
    def sequences(self) -> int:
        return self._batch.sequences

    @property
    def tokens(self) -> int:
        """New tokens, in all."""
        return self._batch.tokens

    @property
    def rows(self) -> int:
        """Those and any padding, or with `context_ranks`, this rank's run of them."""
        return self._batch.rows

    @property
    def own_rows(self) -> slice:
        """Where that run lies. Runs have ceil(all rows / ranks) each, while the rows last."""
        return slice(self._batch.first_row, self._batch.first_row + self.rows)

    def __repr__(self) -> str:
        return (
            f"AttentionBatch(sequences={self.sequences}, tokens={self.tokens}, "
            f"rows={self.rows}, device={self.device!r})"
        )


def unwrap(batch: AttentionBatch) -> _core.AttentionBatch:
    if not isinstance(batch, AttentionBatch):
        raise InvalidArgument(f"expected an AttentionBatch, but got a {type(batch).__name__}")
    return batch._batch


def _options(padded_tokens: int | None, context_ranks: Group | None) -> _core.AttentionBatchOptions:
    return _core.AttentionBatchOptions(
        _values.optional_integer("padded_tokens", padded_tokens),
        _values.optional_native("context_ranks", context_ranks, Group),
    )


def _native_sequences(
    entries: Iterable[AttentionBatch.Sequence | int],
) -> list[_core.BatchSequence]:
    if not isinstance(entries, Iterable):
        raise InvalidArgument(f"sequences must be a list, but are a {type(entries).__name__}")
    kind = AttentionBatch.Sequence
    sequences = (entry if isinstance(entry, kind) else kind(entry) for entry in entries)
    return [_native_sequence(sequence, place) for place, sequence in enumerate(sequences)]


def _native_sequence(sequence: AttentionBatch.Sequence, place: int) -> _core.BatchSequence:
    if sequence.pages is None and sequence.cached != 0:
        raise InvalidArgument("cached needs pages; the cache knows the length of its own sequences")
    if sequence.pages is not None and sequence.index is not None:
        raise InvalidArgument("a sequence may have an index or pages, but has both")

    native = _core.BatchSequence()
    native.tokens = tokens = _values.integer("tokens", sequence.tokens)
    native.index = place if sequence.index is None else _values.integer("index", sequence.index)
    native.planned_length = _values.integer("planned_length", sequence.planned_length)
    native.prefix_length = _values.integer("prefix_length", sequence.prefix_length)
    native.cached = _values.integer("cached", sequence.cached)
    # The library takes an empty table for an absent one, which is only the same without tokens.
    table = functools.partial(table_of, may_be_empty=tokens == 0)
    if sequence.positions is not None:
        positions = np.atleast_2d(_arrays.small_array("positions", sequence.positions))
        native.positions = table("positions", positions, ("axes", tokens)).astype(np.int32)
    if sequence.key_mask is not None:
        native.key_mask = table("key_mask", sequence.key_mask, ("keys",), FLAGS).astype(np.uint8)
    if sequence.mask is not None:
        native.mask = table("mask", sequence.mask, (tokens, "keys"), FLAGS).astype(np.uint8)
    if sequence.packed_mask is not None:
        words = table("packed_mask", sequence.packed_mask, (tokens, "words"), _WORDS)
        native.packed_mask = words.astype(np.uint32)
    if sequence.parents is not None:
        native.parents = table("parents", sequence.parents, (tokens,)).astype(np.int32)
    if sequence.vision is not None:
        native.vision = table("vision", sequence.vision, (tokens,), FLAGS).astype(np.uint8)
    if sequence.pages is not None:
        native.pages = np.array(_values.integers("pages", sequence.pages, _values.INT32), np.int32)
    return native


def table_of(
    name: str,
    values: Any,
    shape: tuple[int | str, ...],
    limits: range = _values.INT32,
    *,
    may_be_empty: bool = True,
) -> npt.NDArray[Any]:
    """Dense whole numbers. An extent that is named is the library's to check."""
    array = _arrays.small_array(name, values)
    fits = array.ndim == len(shape) and all(
        (extent > 0 or may_be_empty) if isinstance(wanted, str) else extent == wanted
        for extent, wanted in zip(array.shape, shape, strict=True)
    )
    if not fits:
        wanted = ", ".join(map(str, shape))
        raise InvalidArgument(f"{name} must be [{wanted}], but is {list(array.shape)}")
    if array.size > 0:
        # A mask of floats is most likely one to be added, in which a zero lets its key through.
        if array.dtype.kind not in "biu":
            raise InvalidArgument(f"{name} must hold integers or booleans, but holds {array.dtype}")
        for extreme in (array.min(), array.max()):
            _values.integer(f"an element of {name}", int(extreme), limits)
    return np.ascontiguousarray(array)
