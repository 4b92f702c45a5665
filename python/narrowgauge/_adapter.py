"""LoRA and DoRA for a `Linear`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import InvalidArgument

if TYPE_CHECKING:
    from narrowgauge._linear import Linear


@dataclasses.dataclass(frozen=True, eq=False)
class AdapterPart:
    """A low-rank change to n adjacent outputs of a layer: their weight W becomes W + scale B A."""

    a: Any
    """`[rank, K]`. The rank may be 0."""
    b: Any
    """`[n, rank]`."""
    _: dataclasses.KW_ONLY
    scale: float = 1.0
    """LoRA's alpha / rank."""
    magnitudes: Any = None
    """`[n]`, for DoRA: the length to which each row of that sum is scaled."""
    first_output: int = 0


def _native_part(part: AdapterPart) -> _core.AdapterPart:
    if not isinstance(part, AdapterPart):
        raise InvalidArgument(
            f"a part of an adapter must be an AdapterPart, but is a {type(part).__name__}"
        )
    return _core.AdapterPart(
        a=_arrays.parameter("a", part.a),
        b=_arrays.parameter("b", part.b),
        scale=_values.real("scale", part.scale),
        magnitudes=_arrays.optional_parameter("magnitudes", part.magnitudes),
        first_output=_values.integer("first_output", part.first_output),
    )


class Adapter:
    """LoRA or DoRA for one layer, whose weight stays as it is. Threads may share an adapter.

    Parts must not overlap, and outputs that none covers are left alone. A GPU keeps their matrices
    in the type that they share, or else in float32; it is fastest if that is the input's type.
    """

    def __init__(self, layer: Linear, *parts: AdapterPart) -> None:
        native_layer = getattr(layer, "_layer", None)
        if not isinstance(native_layer, _core.Linear):
            raise InvalidArgument(f"an adapter needs a Linear, but got a {type(layer).__name__}")
        self._owner = layer
        self._adapter = _core.Adapter(native_layer, [_native_part(part) for part in parts])

    def prepare(self, max_rows: int, dtype: object, output_dtype: object = None) -> None:
        """Extends what `Linear.prepare` promises for these arguments to calls with this adapter.

        The adapter must outlive a graph that uses it.
        """
        self._owner._prepare(self._adapter, max_rows, dtype, output_dtype)


Adapters: TypeAlias = Adapter | Iterable[tuple[int, Adapter | None]] | None
"""One for all rows, or for each run of rows in turn its length and its adapter."""

AdapterLists: TypeAlias = Adapter | Iterable[tuple[int, Adapter | Iterable[Adapter] | None]] | None
"""The same for a layer with several projections, in which a run may have a list."""


def adapter_runs(adapters: Adapters, rows: int) -> list[_core.AdapterRun]:
    runs = _runs(adapters, rows, takes_lists=False)
    return [_core.AdapterRun(length, next(iter(natives), None)) for length, natives in runs]


def adapted_rows(adapters: AdapterLists, rows: int) -> list[_core.AdaptedRows]:
    return [_core.AdaptedRows(*run) for run in _runs(adapters, rows, takes_lists=True)]


def _runs(
    adapters: AdapterLists, rows: int, *, takes_lists: bool
) -> list[tuple[int, list[_core.Adapter]]]:
    if adapters is None:
        return []
    runs = adapters if isinstance(adapters, Iterable) else [(rows, adapters)]
    return [_run(run, takes_lists=takes_lists) for run in runs]


def _run(run: Any, *, takes_lists: bool) -> tuple[int, list[_core.Adapter]]:
    match run:
        case (rows, None):
            natives = []
        case (rows, Adapter() as adapter):
            natives = [adapter._adapter]
        case (rows, Iterable() as adapters) if takes_lists:
            natives = [_values.instance("an adapter", one, Adapter)._adapter for one in adapters]
        case _:
            choices = "an Adapter, a list of them or None" if takes_lists else "an Adapter or None"
            raise InvalidArgument(
                f"adapters must be an Adapter, or pairs of a number of rows and {choices}, "
                f"but there is {run!r:.80}"
            )
    return _values.integer("the rows of a run", rows), natives
