"""Between text and the token ids of one model."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from narrowgauge import _chat, _values
from narrowgauge._errors import CheckpointError, InvalidArgument
from narrowgauge._files import is_listed, read_json_object, read_text

_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = _read_tokenizer(folder / "tokenizer.json")
        self._config = read_json_object(folder / "tokenizer_config.json")
        self._special_tokens = {
            **_special_tokens(read_json_object(folder / "special_tokens_map.json")),
            **_special_tokens(self._config),
        }

    @property
    def stop_tokens(self) -> list[int]:
        """A chat model may name the end of its turn only here."""
        token = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return [] if token is None else [token]

    @property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text."""
        encoding = self._tokenizer.encode("a")
        return list(encoding.ids[: (*encoding.special_tokens_mask, 0).index(0)])

    @functools.cached_property
    def chat_template(self) -> str | None:
        path = self._folder / "chat_template.jinja"
        if is_listed(path):
            return read_text(path)
        template = self._config.get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            defaults = (entry.get("template") for entry in named if entry.get("name") == "default")
            template = next(defaults, template)
        if template is not None and not isinstance(template, str):
            raise CheckpointError(
                f"{self._folder / 'tokenizer_config.json'}: chat_template must be a string, "
                'or a list with a template named "default"'
            )
        return template or None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Adds the start token if the model wants one, unless the text brings its own."""
        _values.text("a prompt", text)
        start = self._special_tokens.get("bos_token")
        return self._encode(text, add_special_tokens and not (start and text.startswith(start)))

    def encode_chat(self, messages: Sequence[_chat.Message]) -> list[int]:
        if self.chat_template is None:
            raise InvalidArgument("this model has no chat template, so it takes text, not messages")
        text = _chat.render(self.chat_template, messages, self._special_tokens)
        _values.text("the output of the chat template", text)
        return self._encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens))

    def decode_stream(self, tokens: Iterator[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to those `after` which they come, in whole characters."""
        # A token's text depends on its predecessor: some decoders drop a space at the start.
        shown, pending = list(after), []
        shown_length = len(self._tokenizer.decode(shown))
        for token in tokens:
            pending.append(token)
            text = self._tokenizer.decode(shown + pending)[shown_length:]
            if text and not text.endswith(_INCOMPLETE_CHARACTER):
                yield text
                shown, pending = pending, []
                shown_length = len(self._tokenizer.decode(shown))
        if rest := self._tokenizer.decode(shown + pending)[shown_length:].rstrip(
            _INCOMPLETE_CHARACTER
        ):
            yield rest

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not is_listed(path):
        raise CheckpointError(f"{path}: there is no such file, so the model takes only token ids")
    text = read_text(path)
    try:
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path}: is not a valid tokenizer ({error})") from None
    # Settings that were saved during training would silently change a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """A token is saved as its text, or as an object that holds the text."""
    found = {}
    for name in (f"{role}_token" for role in _SPECIAL_TOKENS):
        token = config.get(name)
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):
            found[name] = text
    return found
