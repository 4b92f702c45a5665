"""Draws benchmarks as bars of time: a panel for each case, and a bar for each subject."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_OURS, _PEER, _FLOOR = "#0b62a4", "#a3a8b0", "#c2410c"
_PANELS_ACROSS = 5
# In inches.
_WIDTH, _BAR_HEIGHT, _PANEL_MARGIN, _TITLE_HEIGHT = 13, 0.2, 0.55, 0.4


@dataclasses.dataclass(frozen=True)
class Bar:
    seconds: float | None
    """None if the subject is missing, or refused the case."""
    floor_seconds: float | None = None
    is_peer: bool = False


Panel = Mapping[str, Bar]


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    panels: Mapping[str, Panel]
    """All have the same subjects."""
    unit: str = "µs"

    @property
    def rows(self) -> int:
        return -(-len(self.panels) // _PANELS_ACROSS)

    @property
    def height(self) -> float:
        subjects = len(next(iter(self.panels.values())))
        return _TITLE_HEIGHT + self.rows * (_PANEL_MARGIN + subjects * _BAR_HEIGHT)

    def in_unit(self, seconds: float) -> float:
        return seconds * {"µs": 1e6, "ms": 1e3}[self.unit]


def draw(charts: Sequence[Chart], heading: str, path: Path) -> None:
    """One chart below another."""
    from matplotlib.figure import Figure

    heights = [chart.height for chart in charts]
    figure = Figure(figsize=(_WIDTH, sum(heights) + _TITLE_HEIGHT), dpi=150, layout="constrained")
    figure.suptitle(f"{heading}. Shorter is faster; a red mark is the floor.", parse_math=False)
    places = figure.subfigures(len(charts), height_ratios=heights, squeeze=False).flat
    for chart, place in zip(charts, places, strict=True):
        _draw_chart(chart, place)
    figure.savefig(path)


def _draw_chart(chart: Chart, place: Any) -> None:
    place.suptitle(f"{chart.title}, in {chart.unit}", weight="bold", size=10, parse_math=False)
    columns = -(-len(chart.panels) // chart.rows)
    grid = list(place.subplots(chart.rows, columns, sharey=True, squeeze=False).flat)
    for (name, panel), axes in zip(chart.panels.items(), grid, strict=False):
        axes.set_title(name, size=9, loc="left")
        _draw_panel(chart, panel, axes)
    for unused in grid[len(chart.panels) :]:
        unused.remove()


def _draw_panel(chart: Chart, panel: Panel, axes: Any) -> None:
    longest = 0.0
    for row, bar in enumerate(panel.values()):
        length, floor = (chart.in_unit(each or 0) for each in (bar.seconds, bar.floor_seconds))
        axes.barh(row, length, color=_PEER if bar.is_peer else _OURS)
        if floor:
            axes.vlines(floor, row - 0.45, row + 0.45, color=_FLOOR)
        end = max(length, floor)
        axes.text(end, row, f" {_figure(length)}" if length else " missing", va="center", size=8)
        longest = max(longest, end)
    axes.set_yticks(range(len(panel)), list(panel), size=8)
    axes.set(xticks=[], xlim=(0, 1.3 * longest or 1), ylim=(len(panel) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
