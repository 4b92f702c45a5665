"""Tables and bars for the benchmarks that time each scheme at several sizes of input."""

from collections.abc import Sequence

from narrowgauge._bench.linear import FLOOR, OURS
from narrowgauge._cli import output
from narrowgauge._cli.bench.chart import Bar

# Stands in the place of a scheme.
PEER = "peer"

# For a scheme and a subject, the seconds at each size. Our subjects begin with `OURS`.
Seconds = dict[tuple[str, str], list[float | None]]


def table(seconds: Seconds, sizes: Sequence[str], floor: str) -> list[str]:
    """`floor` says what the floor's time is spent on."""
    labels = {FLOOR: f"floor: {floor}"}
    body = [
        (scheme, labels.get(subject, subject), *map(output.microseconds, cells))
        for (scheme, subject), cells in seconds.items()
    ]
    return output.table([("scheme", "", *sizes), *body], text_columns=2)


def panels(seconds: Seconds, sizes: Sequence[str]) -> dict[str, dict[str, Bar]]:
    return {size: _bars(seconds, index) for index, size in enumerate(sizes)}


def _bars(seconds: Seconds, index: int) -> dict[str, Bar]:
    bars = {}
    for (scheme, subject), cells in seconds.items():
        if subject.startswith(OURS):
            bars[subject.replace(OURS, scheme)] = Bar(cells[index], seconds[scheme, FLOOR][index])
        elif subject != FLOOR:
            label = subject if scheme == PEER else f"{scheme}: {subject}"
            bars[label] = Bar(cells[index], is_peer=True)
    return bars
