"""Reads a file of plain text or of JSON Lines, and cuts it into samples of tokens."""

import json
from pathlib import Path

from narrowgauge._errors import InvalidArgument
from narrowgauge._tokenizer import Tokenizer

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Far more than a token usually has, so that a piece of text nearly always fills its sample.
_CHARACTERS_A_TOKEN = 16


def read_corpus(path: Path, tokenizer: Tokenizer) -> str:
    """The records of JSON Lines are joined by blank lines."""
    text = _decode(path).replace("\r\n", "\n")
    if path.suffix.lower() in _JSON_LINES_SUFFIXES:
        if text.lstrip().startswith("["):
            raise InvalidArgument(
                f"{path}: must have a record on each line, but is an array; "
                "`jq -c '.[]'` converts it"
            )
        # Not splitlines(), which also splits at characters that a JSON string may hold.
        lines = enumerate(text.split("\n"), start=1)
        text = "\n\n".join(
            _record_text(line, f"{path}, line {number}", tokenizer)
            for number, line in lines
            if line.strip()
        )
    if not text.strip():
        raise InvalidArgument(f"{path}: holds no text")
    return text


def cut_samples(text: str, tokenizer: Tokenizer, *, count: int, length: int) -> list[list[int]]:
    """Up to `count` runs of up to `length` tokens, spread over the text without overlap.

    Each begins with the start token, if the model has one.
    """
    start = tokenizer.start_tokens[: length - 1]
    room = length - len(start)
    piece = room * _CHARACTERS_A_TOKEN
    if len(text) >= count * piece:
        offsets = (index * len(text) // count for index in range(count))
        pieces = (text[offset : offset + piece] for offset in offsets)
        runs = [tokenizer.encode(each, add_special_tokens=False)[:room] for each in pieces]
    else:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        covered = max(len(tokens), count * room)
        offsets = (index * covered // count for index in range(count))
        runs = [tokens[offset : offset + room] for offset in offsets]
    return [start + run for run in runs if run]


def cut_all(text: str, tokenizer: Tokenizer, *, length: int) -> list[list[int]]:
    """The whole text, as consecutive runs of that kind."""
    start = tokenizer.start_tokens[: length - 1]
    room = length - len(start)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    return [start + tokens[offset : offset + room] for offset in range(0, len(tokens), room)]


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidArgument(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path}: must be text in UTF-8 or UTF-16 ({error})") from None


def _record_text(line: str, place: str, tokenizer: Tokenizer) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{place}: is not valid JSON ({error})") from None
    match record:
        case str(text) | {"text": str(text)}:
            # Text that was cut within an emoji has half a surrogate pair, which no tokenizer takes.
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case {"messages": list(messages)}:
            try:
                return tokenizer.decode(tokenizer.encode_chat(messages), skip_special_tokens=False)
            except InvalidArgument as error:
                raise InvalidArgument(f"{place}: {error}") from None
    raise InvalidArgument(
        f'{place}: must be a string, or an object with a string "text" or a list "messages", '
        f"but is {line.strip():.80}"
    )
