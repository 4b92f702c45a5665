"""A prompt as the library takes it. Making one needs no loaded model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._generation import Generation, Piece, Run
from narrowgauge.distributed import Parallel

if TYPE_CHECKING:
    from narrowgauge._tokenizer import Tokenizer

Text = str | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Request(Generic[Piece]):
    prompt: list[int]
    present: Callable[[Iterator[int]], Iterator[Piece]]


def start(
    requests: Sequence[Request[Piece]],
    options: _core.GenerationOptions,
    model: _core.Model,
    context: _core.Context,
    parallel: Parallel | None = None,
) -> list[Generation[Piece]]:
    """As one batch."""
    if options.temperature > 0:
        # Ranks that sampled apart would add up parts of different texts.
        options.seed = model.first_ranks_number(options.seed)
    prompts = [request.prompt for request in requests]
    run = Run(_core.Generator(model, context, prompts, options), options.seed, parallel)
    return [
        Generation(run, index, request.prompt, request.present)
        for index, request in enumerate(requests)
    ]


def text_request(
    prompt: Text,
    options: _core.GenerationOptions,
    *,
    chat: bool,
    tokenizer: Tokenizer,
    vocabulary: int,
) -> Request[str]:
    """Adds the tokenizer's stop tokens to `options`."""
    own_stops = (token for token in tokenizer.stop_tokens if token < vocabulary)
    options.stop_tokens = list({*options.stop_tokens, *own_stops})
    if isinstance(prompt, str) and chat and tokenizer.chat_template is not None:
        prompt = [{"role": "user", "content": _values.text("a prompt", prompt)}]
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
        return Request(tokens, functools.partial(tokenizer.decode_stream, after=tokens))
    if not chat:
        raise InvalidArgument("messages need the chat template, but chat is False")
    return Request(tokenizer.encode_chat(prompt), tokenizer.decode_stream)
