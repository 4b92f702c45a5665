"""The library's collectives on a process group of `torch.distributed`."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from narrowgauge import _core
from narrowgauge._errors import DeviceError, InvalidArgument, first_line

# Of point-to-point messages, far from the small tags that programs use.
_UNUSED_TAG = 0x6E67_0000
_FAILURE_TAG = 0x6E67_0001

# How long a rank whose call failed waits for the others to say the same.
_PATIENCE = datetime.timedelta(seconds=5)


class Exchanges:
    """Takes flat tensors, and gives torch their own memory."""

    def __init__(self, process_group: Any) -> None:
        if not dist.is_initialized():
            raise InvalidArgument("a Group needs torch.distributed.init_process_group first")
        self._group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(self._group, dist.ProcessGroup):
            raise InvalidArgument(
                "a Group needs a torch process group that this process is a member of, but got "
                f"{process_group!r:.80}"
            )
        self.rank: int = self._group.rank()
        self.ranks: int = self._group.size()
        self._has_gloo = "cpu:gloo" in dist.get_backend_config(self._group)

    def all_reduce(self, values: _core.Tensor, stream: int) -> None:
        with self._exchange("all-reduce", values.device, stream):
            dist.all_reduce(_shared(values), group=self._group)

    def all_gather(self, part: _core.Tensor, parts: _core.Tensor, stream: int) -> None:
        with self._exchange("all-gather", part.device, stream):
            dist.all_gather_into_tensor(_shared(parts), _shared(part), group=self._group)

    def all_to_all(self, sent: _core.Tensor, received: _core.Tensor, stream: int) -> None:
        with self._exchange("all-to-all", sent.device, stream):
            dist.all_to_all_single(_shared(received), _shared(sent), group=self._group)

    def settle_failure(self) -> None:
        """After a call has failed here: keeps the group if it did everywhere, or else hangs up."""
        if not self._has_gloo:
            return
        try:
            messages = [
                transfer([_signal()], peer, _FAILURE_TAG)
                for peer in self._peers()
                for transfer in (self._group.recv, self._group.send)
            ]
            for message in messages:
                message.wait(_PATIENCE)
        except RuntimeError:
            self._hang_up()

    def _peers(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank != self.rank]

    @contextlib.contextmanager
    def _exchange(self, name: str, device: _core.Device, stream: int) -> Iterator[None]:
        try:
            with _ordered_in(device, stream):
                yield
        except RuntimeError as error:
            self._hang_up()
            raise DeviceError(
                f"an {name} failed on rank {self.rank} of {self.ranks}: {first_line(error)}"
            ) from error

    def _hang_up(self) -> None:
        """Fails the ranks that wait for this one, and so would not notice another's death.

        Gloo has no abort, but closes all of a group's connections when a wait times out.
        """
        if not self._has_gloo:
            return
        for peer in self._peers():
            with contextlib.suppress(RuntimeError):
                never_sent = self._group.recv([_signal()], peer, _UNUSED_TAG)
                never_sent.wait(datetime.timedelta(milliseconds=1))


def _signal() -> Any:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _shared(tensor: _core.Tensor) -> Any:
    # A bare capsule brings no stream for torch to wait on.
    return torch.from_dlpack(tensor.export().__dlpack__())


def _ordered_in(device: _core.Device, stream: int) -> contextlib.AbstractContextManager[Any]:
    if device.is_host:
        return contextlib.nullcontext()
    # For the handle 0, ExternalStream would give a new stream and not the default one.
    wrapped = (
        torch.cuda.ExternalStream(stream, device.index)
        if stream
        else torch.cuda.default_stream(device.index)
    )
    ordered: contextlib.AbstractContextManager[Any] = torch.cuda.stream(wrapped)
    return ordered
