"""One run of a model, as it happens."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from narrowgauge import _core

Piece = TypeVar("Piece")


@dataclasses.dataclass
class _Record:
    """Apart from `Generation`, so that no cycle keeps an abandoned run's cache on the device."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0


def _generate(generator: _core.Generator, record: _Record) -> Iterator[int]:
    start = time.perf_counter()
    token = generator.next()
    first_token_time = time.perf_counter()
    record.prompt_seconds = first_token_time - start
    while token is not None:
        record.tokens.append(token)
        record.generation_seconds = time.perf_counter() - first_token_time
        yield token
        token = generator.next()
    record.finish_reason = generator.finish_reason and generator.finish_reason.name


class Generation(Generic[Piece]):
    """An iterator over pieces of text, or token ids, as they come. Made by `Model.stream`."""

    def __init__(
        self,
        generator: _core.Generator,
        prompt: list[int],
        seed: int,
        present: Callable[[Iterator[int]], Iterator[Piece]],
    ) -> None:
        self._prompt = prompt
        self._seed = seed
        self._record = _Record()
        self._pieces = present(_generate(generator, self._record))

    def __iter__(self) -> Iterator[Piece]:
        return self

    def __next__(self) -> Piece:
        return next(self._pieces)

    @property
    def prompt_tokens(self) -> list[int]:
        """The prompt as the model sees it, chat template included."""
        return list(self._prompt)

    @property
    def seed(self) -> int:
        """The one that was given or drawn. Giving it again repeats the sample."""
        return self._seed

    @property
    def tokens(self) -> list[int]:
        """Those generated so far, without the stop token."""
        return list(self._record.tokens)

    @property
    def finish_reason(self) -> str | None:
        """Once it has ended: "stop_token", "max_tokens" or "context_full"."""
        return self._record.finish_reason

    @property
    def prompt_seconds(self) -> float:
        """The wall time to the first token. Kernels are compiled before it starts."""
        return self._record.prompt_seconds

    @property
    def generation_seconds(self) -> float:
        """The wall time from the first token to the latest."""
        return self._record.generation_seconds
