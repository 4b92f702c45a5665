"""Real processes on Gloo over the loopback interface, which run tests' functions as ranks."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback

from narrowgauge.distributed import Group

SIZE = 4
# On a GPU, one call may first compile over a hundred kernels.
_PATIENCE_SECONDS = 300

# torch is imported once, by the server that the ranks are forked from.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["narrowgauge", "pytest", "torch.distributed"])

_groups = {}


class Died(Exception):
    """The outcome of a rank whose process ended."""


def grid():
    """On a rank of four: its group in {0, 1} and {2, 3}, and that in {0, 2} and {1, 3}."""
    return _groups[2], _groups["across"]


def alone_on_nccl():
    """On a rank: a group of it alone."""
    import torch.distributed as dist

    if "nccl" not in _groups:
        alone = dist.new_group([dist.get_rank()], backend="nccl", use_local_synchronization=True)
        _groups["nccl"] = Group(alone)
    return _groups["nccl"]


def _join(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    import torch
    import torch.distributed as dist

    # It sets OpenMP's default, and so the library's.
    torch.set_num_threads(1)
    # An exchange that only this would end counts as a hang.
    timeout = datetime.timedelta(seconds=10 * _PATIENCE_SECONDS)
    store = dist.FileStore(os.path.join(folder, "store"), SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=SIZE, timeout=timeout)
    _groups[SIZE] = Group()
    partitions = {1: [[0], [1], [2], [3]], 2: [[0, 1], [2, 3]], "across": [[0, 2], [1, 3]]}
    for name, members in partitions.items():
        _groups[name] = Group(dist.new_subgroups_by_enumeration(members, timeout=timeout)[0])


def _serve(rank, folder, connection):
    _join(rank, folder)
    while True:
        count, function, arguments, keywords = connection.recv()
        try:
            connection.send((function(_groups[count], *arguments, **keywords), None))
        except BaseException as error:  # pytest's failures are no Exceptions
            sent = error if isinstance(error, Exception) else AssertionError(str(error))
            connection.send((sent, traceback.format_exc()))


class Pool:
    """Calls `function(group, ...)` on 1, 2 or 4 ranks, with a `narrowgauge.distributed.Group`.

    The function, its arguments and its result are pickled, so each rank imports its module. The
    processes are reused until one of them raises or dies.
    """

    def __init__(self):
        self._workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, count, function, *arguments, **keywords):
        """Each rank's result. If one raises, the test fails with its traceback."""
        results = []
        for rank, (value, trace) in enumerate(self._answers(count, function, arguments, keywords)):
            if trace is not None:
                self._stop()
                raise AssertionError(f"rank {rank} of {count} failed:\n{trace}")
            results.append(value)
        return results

    def outcomes(self, count, function, *arguments, **keywords):
        """Each rank's result, or what it raised, or a `Died`. Those that raise stay alive."""
        answers = list(self._answers(count, function, arguments, keywords))
        if any(trace is not None for _, trace in answers):
            self._stop()
        return [value for value, _ in answers]

    def _answers(self, count, function, arguments, keywords):
        if not self._workers:
            self._start()
        connections = [connection for _, connection in self._workers[:count]]
        for connection in connections:
            connection.send((count, function, arguments, keywords))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for rank, connection in enumerate(connections):
            if not connection.poll(max(0, deadline - time.monotonic())):
                others = [other.recv()[1] for other in connections[rank + 1 :] if other.poll()]
                self._stop()
                raise AssertionError("\n".join([f"rank {rank} hangs", *filter(None, others)]))
            try:
                yield connection.recv()
            except (EOFError, ConnectionError):
                yield Died(), "its process ended"

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(SIZE):
            ours, theirs = _processes.Pipe()
            arguments = (rank, self._folder.name, theirs)
            process = _processes.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _stop(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = []
