"""A prompt and its options as the library takes them. Making one needs no loaded model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._generation import Generation, Piece

if TYPE_CHECKING:
    from narrowgauge._tokenizer import Tokenizer

Text = str | Sequence[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Request(Generic[Piece]):
    prompt: list[int]
    options: _core.GenerationOptions
    present: Callable[[Iterator[int]], Iterator[Piece]]

    def start(self, model: _core.Model, context: _core.Context) -> Generation[Piece]:
        generator = _core.Generator(model, context, self.prompt, self.options)
        return Generation(generator, self.prompt, self.options.seed, self.present)


def text_request(
    prompt: Text,
    options: _core.GenerationOptions,
    *,
    chat: bool,
    tokenizer: Tokenizer,
    vocabulary: int,
) -> Request[str]:
    """Adds the tokenizer's stop tokens to `options`."""
    options.stop_tokens += [token for token in tokenizer.stop_tokens if token < vocabulary]
    if isinstance(prompt, str) and chat and tokenizer.chat_template is not None:
        prompt = [{"role": "user", "content": _values.text("a prompt", prompt)}]
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
        return Request(tokens, options, functools.partial(tokenizer.decode_stream, after=tokens))
    if not chat:
        raise InvalidArgument("messages need the chat template, but chat is False")
    return Request(tokenizer.encode_chat(prompt), options, tokenizer.decode_stream)
