"""Following the rows of weights through the conversions of transformers.

Between a checkpoint and a model, transformers renames, splits, joins and stacks weights. It can do
that only to plain tensors, so a tracer goes in a weight's place: int64 `[N, 2]`, counting up from a
number of its own. What comes out says which rows of which weights belong there, and its two
columns show whether it was transposed.
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch

from narrowgauge import _core

Source = TypeVar("Source")


def is_tracer(matrix: torch.Tensor) -> bool:
    """Of what stands where floats would."""
    return bool(matrix.dtype == torch.int64)


def has_whole_rows(tracer: torch.Tensor) -> bool:
    """False if it was transposed, or its columns were moved in any other way."""
    if tracer.ndim < 2 or tracer.shape[-1] != 2:
        return False
    first, second = tracer.unbind(-1)
    return bool((first % 2 == 0).all() and (second == first + 1).all())


class Tracers(Generic[Source]):
    """Hands out tracers, and tells what they stand for."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._starts = array.array("q", [0])

    def add(self, source: Source, rows: int) -> torch.Tensor:
        start = self._starts[-1]
        self._sources.append(source)
        self._starts.append(start + rows)
        return torch.arange(2 * start, 2 * (start + rows), device="cpu").view(rows, 2)

    def trace(self, tracer: torch.Tensor) -> tuple[list[Source], list[int]]:
        """The sources of a tracer with whole rows, and its rows among theirs once joined."""
        numbers = tracer[..., 0].flatten().numpy() // 2
        starts = np.asarray(self._starts)
        used, owners = np.unique(starts.searchsorted(numbers, "right") - 1, return_inverse=True)
        sizes = starts[used + 1] - starts[used]
        shifts = sizes.cumsum() - sizes - starts[used]
        return [self._sources[index] for index in used], (numbers + shifts[owners]).tolist()


def rows_of(weights: Sequence[_core.QuantizedWeight], rows: list[int]) -> _core.QuantizedWeight:
    """What `Tracers.trace` describes. No value is rounded again."""
    joined = weights[0] if len(weights) == 1 else _core.join(weights)
    is_whole = rows == list(range(joined.out_features))
    return joined if is_whole else _core.select_rows(joined, rows)
