"""Continue a prompt, or answer it if the model is a chat model."""

import argparse
import functools
from pathlib import Path

from narrowgauge import _core, _locate, _options
from narrowgauge._cli import loading, output
from narrowgauge._generation import Generation
from narrowgauge._model import require_device
from narrowgauge._request import Request, text_request

_ENDINGS = {
    "max_tokens": "; cut off by --max-tokens",
    "context_full": "; cut off because the context is full",
}


def configure(parser: argparse.ArgumentParser) -> None:
    defaults = _options.GenerationOptions()
    flag = parser.add_argument
    flag("model", help=loading.MODEL_HELP)
    flag("--prompt", required=True, metavar="TEXT", help="what to answer or continue")
    flag("--no-chat", action="store_true", help="do not apply the model's chat template")
    flag(
        "--max-tokens",
        type=loading.positive_integer,
        default=defaults.max_tokens,
        metavar="N",
        help="the most to generate (default: %(default)s)",
    )
    flag(
        "--temperature",
        type=float,
        default=defaults.temperature,
        metavar="T",
        help="0, the default, is greedy",
    )
    flag(
        "--top-k",
        type=int,
        default=defaults.top_k,
        metavar="K",
        help="sample among the K likeliest tokens (default: all)",
    )
    flag(
        "--top-p",
        type=float,
        default=defaults.top_p,
        metavar="P",
        help="of those, among the likeliest that hold this much probability (default: 1)",
    )
    flag("--seed", type=int, help="for sampling (default: a fresh one, which is printed)")
    loading.add_load_flags(parser)
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> None:
    options = loading.load_options(arguments)
    sampling = _options.generation_options(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
    )
    require_device(options)
    folder = _locate.find_model(arguments.model, arguments.revision)
    request = _checked_request(arguments, folder, options, sampling)
    if arguments.seed is None and sampling.temperature > 0:
        output.note(f"seed: {sampling.seed}")

    model = loading.load_with_progress(functools.partial(_core.load_model, folder), options)
    generation = request.start(model, _core.Context(model.description.device, options.threads))
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    _note_speed(generation)


def _checked_request(
    arguments: argparse.Namespace,
    folder: Path,
    options: _core.LoadOptions,
    sampling: _core.GenerationOptions,
) -> Request[str]:
    """Finds whatever is wrong with the prompt without the wait for a load."""
    # The other commands need not wait for the tokenizer's imports.
    from narrowgauge._tokenizer import Tokenizer

    model = _core.describe_model(folder, options)
    tokenizer, chat = Tokenizer(folder), not arguments.no_chat
    request = text_request(
        arguments.prompt, sampling, chat=chat, tokenizer=tokenizer, vocabulary=model.vocabulary
    )
    _core.check_generation(model, request.prompt, request.options)
    if chat and tokenizer.chat_template is None:
        output.note(
            "note: the prompt is continued, not answered, because the model has no chat template "
            "in tokenizer_config.json or chat_template.jinja"
        )
    return request


def _note_speed(generation: Generation[str]) -> None:
    prompt, generated = len(generation.prompt_tokens), len(generation.tokens)
    output.note(f"prompt: {prompt} tokens, {prompt / generation.prompt_seconds:.1f} tokens/s")
    # The first token comes with the prompt.
    speed = (
        f", {(generated - 1) / generation.generation_seconds:.1f} tokens/s" if generated > 1 else ""
    )
    ending = _ENDINGS.get(generation.finish_reason or "", "")
    output.note(f"generation: {generated} tokens{speed}{ending}")
