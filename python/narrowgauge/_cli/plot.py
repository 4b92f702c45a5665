"""Draws the report of `compare`: quality against speed."""

import importlib.util
from pathlib import Path
from typing import Any

from narrowgauge._cli import output
from narrowgauge._cli.output import Report
from narrowgauge._errors import Error, InvalidArgument

_SUFFIXES = (".svg", ".png", ".pdf")
_PANELS = {
    "prompt_tokens_per_second": "prompt, tokens/s",
    "generated_tokens_per_second": "generation, tokens/s",
}
_BEST, _OTHER, _BASELINE = "#0b62a4", "#8a8f98", "#c2410c"
_BEST_LABEL = "no other scheme is both faster and closer"
# Where a label is tried, in points from its marker.
_LABEL_OFFSETS = [(side * 6, rise) for rise in (0, 9, -9, 18, -18, 27, -27) for side in (1, -1)]


def check(path: Path) -> None:
    """Before the measurements, which take minutes."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidArgument(f"--plot must end in {', '.join(_SUFFIXES)}, but is {path}")
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidArgument(f"--plot must name a file in a folder that exists, but is {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise Error("--plot needs matplotlib: pip install 'narrowgauge[plot]'")


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), dpi=150, layout="constrained")
    figure.suptitle(
        f"{Path(report['model']).name} on {output.device_label(report)}, {report['math']} math",
        parse_math=False,
    )
    panels = dict(zip(_PANELS, figure.subplots(1, len(_PANELS), sharey=True), strict=True))
    for speed, axes in panels.items():
        _draw_points(axes, report["schemes"], speed)
    figure.axes[0].set_ylabel("KL divergence (lower is better)")
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=2, fontsize=9, frameon=False)
    # Labels avoid each other, so they wait until the axes have their places.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for speed, axes in panels.items():
        _draw_labels(axes, _points(report["schemes"], speed))
    figure.savefig(path)


def unbeaten(points: dict[str, tuple[float, float]]) -> list[tuple[float, float]]:
    """Those with no other that is both faster and closer, from slow to fast."""
    return sorted(
        (speed, loss)
        for speed, loss in points.values()
        if not any(faster > speed and closer < loss for faster, closer in points.values())
    )


def _points(rows: list[Report], speed: str) -> dict[str, tuple[float, float]]:
    """A divergence of zero has no place on a logarithmic axis."""
    return {
        Path(row["name"]).name: (row[speed], row["kl_divergence"])
        for row in rows[1:]
        if row[speed] and row["kl_divergence"]
    }


def _draw_points(axes: Any, rows: list[Report], speed: str) -> None:
    points = _points(rows, speed)
    if points:
        axes.scatter(*zip(*points.values(), strict=True), color=_OTHER, s=22, zorder=2)
        best = zip(*unbeaten(points), strict=True)
        axes.plot(*best, "o-", color=_BEST, linewidth=1, zorder=3, label=_BEST_LABEL)
        axes.set_yscale("log")
    if baseline := rows[0][speed]:
        axes.axvline(baseline, color=_BASELINE, linestyle="--", linewidth=1, label=rows[0]["name"])
    axes.set_xlim(0, 1.25 * max((row[speed] or 1) for row in rows))
    axes.margins(y=0.1)
    axes.set_xlabel(_PANELS[speed])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_labels(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    from matplotlib.transforms import Bbox

    markers = (axes.transData.transform(point) for point in points.values())
    taken = [Bbox([marker, marker]).padded(5) for marker in markers]
    for name, point in points.items():
        label = axes.annotate(
            name, point, (0, 0), textcoords="offset points", va="center", size=8, parse_math=False
        )
        label.set_bbox({"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.5})
        for offset in _LABEL_OFFSETS:
            label.set(position=offset, ha="left" if offset[0] > 0 else "right")
            if not any(label.get_window_extent().overlaps(other) for other in taken):
                break
        taken.append(label.get_window_extent())
