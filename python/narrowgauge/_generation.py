"""One run of a model, as it happens."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from narrowgauge import _core
from narrowgauge.distributed import Parallel, in_step

Piece = TypeVar("Piece")


@dataclasses.dataclass
class _Record:
    """Apart from `Generation`, so that no cycle keeps an abandoned run's cache on the device."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0
    proposed_tokens: int = 0
    accepted_tokens: int = 0


class Run:
    """The generator that the prompts of a batch share. Threads may each follow one of them."""

    def __init__(self, generator: _core.Generator, seed: int, parallel: Parallel | None) -> None:
        self.seed = seed
        self._parallel = parallel
        self._generator = generator
        self._lock = threading.Lock()
        self._start: float | None = None
        self._prompts_end: float | None = None

    def tokens(self, prompt: int, record: _Record) -> Iterator[int]:
        while record.finish_reason is None:
            with self._lock, in_step(self._parallel):
                token = self._poll(prompt, record)
            if token is not None:
                yield token

    def _poll(self, prompt: int, record: _Record) -> int | None:
        """One step at most, so that Python can notice Ctrl-C during a beam search."""
        self._start = self._start or time.perf_counter()
        has_answer = self._generator.poll(prompt)
        self._prompts_end = self._prompts_end or time.perf_counter()
        record.prompt_seconds = self._prompts_end - self._start
        counts = self._generator.draft_counts(prompt)
        record.proposed_tokens, record.accepted_tokens = counts.proposed, counts.accepted

        token = self._generator.next(prompt) if has_answer else None
        if token is not None:
            record.tokens.append(token)
            record.generation_seconds = time.perf_counter() - self._prompts_end
        elif reason := self._generator.finish_reason(prompt):
            record.finish_reason = reason.name
        return token


class Generation(Generic[Piece]):
    """An iterator over pieces of text, or token ids, as they come. Made by `Model.stream`."""

    def __init__(
        self,
        run: Run,
        index: int,
        prompt: list[int],
        present: Callable[[Iterator[int]], Iterator[Piece]],
    ) -> None:
        self._prompt = prompt
        self._seed = run.seed
        self._record = _Record()
        self._pieces = present(run.tokens(index, self._record))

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
        """The wall time of the first step, which reads the prompts. Kernels are compiled before."""
        return self._record.prompt_seconds

    @property
    def generation_seconds(self) -> float:
        """The wall time from then to the latest token."""
        return self._record.generation_seconds

    @property
    def proposed_tokens(self) -> int:
        """How many tokens the draft has guessed."""
        return self._record.proposed_tokens

    @property
    def accepted_tokens(self) -> int:
        """How many of those the model has kept."""
        return self._record.accepted_tokens
