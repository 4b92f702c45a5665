"""The context that a call runs on."""

import contextlib
import threading
from collections.abc import Iterator

from narrowgauge import _arrays, _core
from narrowgauge._errors import InvalidArgument


def refuse_if_capturing(device: _core.Device) -> None:
    """For when a call needs memory or a kernel, neither of which a capture can get."""
    if _arrays.is_capturing(device):
        raise InvalidArgument(
            "to be captured, a call must be prepared on the capturing thread and stream: run "
            "layer.prepare(max_rows, dtype) under torch.cuda.stream(s), and then capture with "
            "torch.cuda.graph(g, stream=s)"
        )


class _Contexts(threading.local):
    """Scratch belongs to one stream of one thread, and all layers there share it."""

    def __init__(self) -> None:
        self._contexts: dict[tuple[str, int, int | None], _core.Context] = {}
        self._given: _core.Context | None = None

    def current(self, device: _core.Device, threads: int = 0) -> _core.Context:
        if self._given is not None:
            return self._given
        stream = _arrays.current_stream(device)
        key = (device.name, threads, stream)
        if key not in self._contexts:
            refuse_if_capturing(device)
            self._contexts[key] = _core.Context(device, threads, stream)
        return self._contexts[key]

    @contextlib.contextmanager
    def using(self, context: _core.Context) -> Iterator[None]:
        """Runs this thread's calls on a context of the caller's own."""
        previous, self._given = self._given, context
        try:
            yield
        finally:
            self._given = previous


_CONTEXTS = _Contexts()
current = _CONTEXTS.current
using = _CONTEXTS.using
