"""Times torch's operations by the method of src/bench/timing.cpp."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

_SAMPLES = 9
_MIN_GRAPH_CALLS = 12
_REST_FACTOR = 4
_HOST_SAMPLE_SECONDS = 0.02


def seconds_per_call(calls: Sequence[Call], on_host: bool) -> float:
    """The median time of a call. They run back to back, and each has its own copy of the weight."""
    return _host_seconds(calls) if on_host else _graph_seconds(calls)


def _host_seconds(calls: Sequence[Call]) -> float:
    turns = itertools.cycle(calls)

    def sample(count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(turns, count):
            call()
        return (time.perf_counter() - start) / count

    sample(1)
    count = math.ceil(_HOST_SAMPLE_SECONDS / sample(1))
    return statistics.median(sample(count) for _ in range(_SAMPLES))


def _graph_seconds(calls: Sequence[Call]) -> float:
    calls[0]()
    torch.cuda.synchronize()
    rounds = max(1, _MIN_GRAPH_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in list(calls) * rounds:
            call()

    def sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    sample()
    seconds = statistics.median(sample() for _ in range(_SAMPLES))
    time.sleep(_REST_FACTOR * _SAMPLES * seconds)
    return seconds / (rounds * len(calls))
