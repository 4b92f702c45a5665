"""Continue a prompt, or answer it if the model is a chat model."""

import argparse
import functools

from narrowgauge import _core, _locate, _options
from narrowgauge._cli import loading, output
from narrowgauge._generation import Generation
from narrowgauge._model import Model, require_device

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
    flag("--seed", type=int, default=defaults.seed, help="for sampling (default: %(default)s)")
    loading.add_load_flags(parser)
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> None:
    options = loading.load_options(arguments)
    require_device(options)
    folder = _locate.find_model(arguments.model, arguments.revision)
    loaded = loading.load_with_progress(functools.partial(_core.load_model, folder), options)
    prompt: str = arguments.prompt
    generation = Model(loaded, folder, options.threads).stream(
        prompt,
        chat=not arguments.no_chat,
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
    )
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)
    _note_speed(generation)


def _note_speed(generation: Generation[str]) -> None:
    prompt, generated = len(generation.prompt_tokens), len(generation.tokens)
    output.note(f"prompt: {prompt} tokens, {prompt / generation.prompt_seconds:.1f} tokens/s")
    # The first token comes with the prompt.
    speed = (
        f", {(generated - 1) / generation.generation_seconds:.1f} tokens/s" if generated > 1 else ""
    )
    ending = _ENDINGS.get(generation.finish_reason or "", "")
    output.note(f"generation: {generated} tokens{speed}{ending}")
