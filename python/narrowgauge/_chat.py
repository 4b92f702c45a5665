"""Chat templates, rendered in a sandbox with the conventions of transformers."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from narrowgauge import _values
from narrowgauge._errors import CheckpointError, InvalidArgument

Message = Mapping[str, Any]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and here only renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise InvalidArgument(f"the chat template refuses these messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment


def render(template: str, messages: Sequence[Message], special_tokens: Mapping[str, str]) -> str:
    """The conversation as text, up to where the assistant's answer begins."""
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InvalidArgument(
                f"a message needs a role and content, both strings, but is {message!r:.80}"
            )
        for key in ("role", "content"):
            _values.text(f"the {key} of message {index}", message[key])
    try:
        compiled = _environment().from_string(template)
        return compiled.render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=True,
            **special_tokens,
        )
    except InvalidArgument:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise CheckpointError(f"the model's chat template failed: {error}") from None
