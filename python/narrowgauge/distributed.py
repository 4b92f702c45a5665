"""Splitting layers and models among the processes of `torch.distributed`; see docs/parallel.md."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from narrowgauge import _core, _values

__all__ = ["Group", "Parallel"]


class Group:
    """The ranks of a torch process group on Gloo or NCCL, by default of all processes.

    They make the same calls in the same order, from one thread each. If an exchange fails, the call
    raises `DeviceError`, and the process group is of no further use. On Gloo, a call that only
    some ranks refuse fails the others in that way.
    """

    def __init__(self, process_group: Any = None) -> None:
        # Only those who make a group need torch.
        from narrowgauge._exchanges import Exchanges

        self._exchanges = Exchanges(process_group)
        self._collectives = _core.Collectives(self._exchanges, self.rank, self.ranks)

    @property
    def rank(self) -> int:
        """This process's number in the group."""
        return self._exchanges.rank

    @property
    def ranks(self) -> int:
        return self._exchanges.ranks

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, ranks={self.ranks})"

    def _native(self) -> _core.Collectives:
        return self._collectives


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallel:
    """The groups among which work is split. None is this rank alone."""

    tensor: Group | None = None
    """Each rank has some of the heads, and a share of the width of each MLP."""
    expert: Group | None = None
    """Each rank has some of the experts, whole."""
    context: Group | None = None
    """Each rank has all the weights, and some of the tokens."""

    def _native(self) -> _core.Parallel:
        return _core.Parallel(
            tensor=_values.optional_native("tensor", self.tensor, Group),
            expert=_values.optional_native("expert", self.expert, Group),
            context=_values.optional_native("context", self.context, Group),
        )


def native_parallel(parallel: Parallel | None) -> _core.Parallel:
    return _values.instance(
        "parallel", Parallel() if parallel is None else parallel, Parallel
    )._native()


@contextlib.contextmanager
def in_step(parallel: Parallel | None) -> Iterator[None]:
    """Around a call that all ranks make, so that none waits for one on which it has failed."""
    try:
        yield
    except Exception:
        if parallel is not None:
            groups = dict.fromkeys((parallel.tensor, parallel.expert, parallel.context))
            for group in filter(None, groups):
                group._exchanges.settle_failure()
        raise
