"""From numbers of ranks to this process's groups and device, under a launcher such as torchrun."""

import atexit
import dataclasses
import functools
import importlib.util
import math
import os

import numpy as np

from narrowgauge import _core, _values
from narrowgauge._errors import DeviceError, InvalidArgument, first_line
from narrowgauge.distributed import Group, Parallel, native_parallel

_Members = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Split:
    """See `narrowgauge.load`."""

    tensor_parallel: int | None = None
    expert_parallel: int | None = None
    context_parallel: int | None = None
    parallel: Parallel | None = None

    def apply(self, options: _core.LoadOptions, device: str) -> Parallel | None:
        """Gives the options this rank's device and groups, and returns the groups.

        All processes must call it.
        """
        sizes = self._sizes()
        if self.parallel is None and not _wants_groups(sizes):
            return None
        if self.parallel is not None and sizes:
            raise InvalidArgument("give either parallel or numbers of ranks, not both")
        options.device = own_device = _own_device(str(device))
        parallel = _join(sizes, own_device) if self.parallel is None else self.parallel
        options.parallel = native_parallel(parallel)
        return parallel

    def _sizes(self) -> dict[str, int]:
        """Neighbours get the groups that exchange the most, so those come last."""
        given = {
            "context": self.context_parallel,
            "expert": self.expert_parallel,
            "tensor": self.tensor_parallel,
        }
        return {
            kind: _values.integer(f"{kind}_parallel", size, range(1, 2**31))
            for kind, size in given.items()
            if size is not None
        }


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _wants_groups(sizes: dict[str, int]) -> bool:
    """A single rank that no launcher started can do without."""
    return bool(sizes) and ("WORLD_SIZE" in os.environ or max(sizes.values()) > 1)


def _own_device(device: str) -> _core.Device:
    if importlib.util.find_spec("torch") is None:
        raise InvalidArgument("a model that is split among ranks needs torch; install it")
    import torch

    cards = torch.cuda.device_count() if device == "auto" or device.startswith("cuda") else 0
    if device == "auto":
        device = "cuda" if cards else "cpu"
    named = _core.Device.named(device)
    if not named.is_host and not cards:
        raise DeviceError(f"ranks on {device} exchange through torch, which finds no GPU")
    if device != "cuda":
        return named
    return _core.Device.named(f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % cards}")


def _backend(device: _core.Device) -> str:
    """NCCL refuses two ranks on one card. Each process may number the cards in its own way."""
    import torch
    import torch.distributed as dist

    if device.is_host:
        return "gloo"
    own_card = str(torch.cuda.get_device_properties(device.name).uuid)
    cards = [None] * dist.get_world_size()
    everyone = dist.new_group(backend="gloo")
    dist.all_gather_object(cards, own_card, everyone)
    dist.destroy_process_group(everyone)
    return "nccl" if len(set(cards)) == len(cards) else "gloo"


def _join(sizes: dict[str, int], device: _core.Device) -> Parallel:
    import torch.distributed as dist

    if dist.is_initialized():
        processes = dist.get_world_size()
    else:
        processes = int(os.environ.get("WORLD_SIZE", "1"))
    axes = _axes(sizes, processes)
    if not dist.is_initialized():
        _initialize()
    backend = _backend(device)

    grid = np.arange(processes).reshape(tuple(axes.values()))
    groups = {}
    for axis, (kind, size) in enumerate(axes.items()):
        members = np.moveaxis(grid, axis, -1).reshape(-1, size).tolist()
        groups[kind] = _group(dist.group.WORLD, tuple(map(tuple, members)), backend)
    if "expert" in sizes and "expert" not in axes:
        groups["expert"] = groups["tensor"]
    return Parallel(**groups)


def _axes(sizes: dict[str, int], processes: int) -> dict[str, int]:
    """The processes form a grid, in which the tensor ranks may be the expert ranks too."""
    choices = [sizes]
    if "expert" in sizes and sizes["expert"] == sizes.get("tensor"):
        choices.append({kind: size for kind, size in sizes.items() if kind != "expert"})
    for axes in choices:
        if math.prod(axes.values()) == processes:
            return axes
    wanted = " and ".join(f"{kind} parallel {size}" for kind, size in reversed(sizes.items()))
    counts = sorted({math.prod(axes.values()) for axes in choices})
    raise InvalidArgument(
        f"{wanted} needs {' or '.join(map(str, counts))} processes, but there "
        f"{'is 1' if processes == 1 else f'are {processes}'}; "
        f"start them with `torchrun --nproc-per-node {counts[0]}`"
    )


def _initialize() -> None:
    import torch.distributed as dist

    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise DeviceError(f"the ranks cannot meet: {first_line(error)}") from error
    atexit.register(_leave)


def _leave() -> None:
    import torch.distributed as dist

    _group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _group(_world: object, members: _Members, backend: str) -> Group:
    """Models that are split alike share their groups, which hold connections and memory."""
    import torch.distributed as dist

    own, _ = dist.new_subgroups_by_enumeration([list(each) for each in members], backend=backend)
    return Group(own)
