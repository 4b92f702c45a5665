"""Continue prompts, or answer them if the model is a chat model."""

import argparse
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from narrowgauge import _core, _launch, _locate, _options
from narrowgauge._cli import loading, output
from narrowgauge._errors import InvalidArgument
from narrowgauge._generation import Generation
from narrowgauge._model import require_device
from narrowgauge._request import Request, start, text_request

_ENDINGS = {
    "max_tokens": "cut off by --max-tokens",
    "context_full": "cut off because the context is full",
}
_SPLITS = {"tensor": "the heads and the MLPs", "expert": "the experts", "context": "the tokens"}


def configure(parser: argparse.ArgumentParser) -> None:
    defaults = _options.GenerationOptions()
    flag = parser.add_argument
    flag("model", help=loading.MODEL_HELP)
    flag(
        "--prompt",
        required=True,
        action="append",
        metavar="TEXT",
        help="what to answer or continue; repeat it for a batch",
    )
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
    _add_search_flags(parser, defaults)
    loading.add_load_flags(parser)
    _add_split_flags(parser)
    parser.set_defaults(command=_run_rank)


def _add_split_flags(parser: argparse.ArgumentParser) -> None:
    for kind, what in _SPLITS.items():
        parser.add_argument(
            f"--{kind}-parallel",
            type=loading.positive_integer,
            metavar="N",
            help=f"split {what} among N of torchrun's processes",
        )


def _add_search_flags(
    parser: argparse.ArgumentParser, defaults: _options.GenerationOptions
) -> None:
    flag = parser.add_argument
    flag(
        "--beams",
        type=loading.positive_integer,
        default=defaults.beams,
        metavar="N",
        help="search with N beams for the likeliest text",
    )
    flag(
        "--length-penalty",
        type=float,
        default=defaults.length_penalty,
        metavar="X",
        help="rank finished beams by log-probability over length^X (default: 1)",
    )
    flag("--draft", metavar="MODEL", help="a cheaper model with the same tokenizer, to guess ahead")
    flag(
        "--draft-tokens",
        type=loading.positive_integer,
        default=defaults.draft_tokens,
        metavar="N",
        help="the most that it guesses ahead (default: %(default)s)",
    )


def _split(arguments: argparse.Namespace) -> _launch.Split:
    return _launch.Split(
        tensor_parallel=arguments.tensor_parallel,
        expert_parallel=arguments.expert_parallel,
        context_parallel=arguments.context_parallel,
    )


def _run_rank(arguments: argparse.Namespace) -> None:
    """Only the first prints, but each reports its own error, which the others may not share."""
    speaks = _launch.is_first_process() or _split(arguments) == _launch.Split()
    with contextlib.nullcontext() if speaks else output.silenced():
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    options = loading.load_options(arguments)
    sampling = _options.generation_options(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        seed=arguments.seed,
        beams=arguments.beams,
        length_penalty=arguments.length_penalty,
        draft_tokens=arguments.draft_tokens,
    )
    if arguments.draft is not None and sampling.beams > 1:
        raise InvalidArgument("beam search cannot use a draft; give --beams or --draft")
    _split(arguments).apply(options, arguments.device)
    require_device(options)
    folder = _locate.find_model(arguments.model, arguments.revision)
    requests = _checked_requests(arguments, folder, options, sampling)
    load_draft = None if arguments.draft is None else _draft_loader(arguments)
    if arguments.seed is None and sampling.temperature > 0:
        output.note(f"seed: {sampling.seed}")

    model = _load(folder, options)
    if load_draft:
        sampling.draft = load_draft(model.description.device)
    context = _core.Context(model.description.device, options.threads)
    generations = start(requests, sampling, model, context)
    _print(generations)
    _note_speed(generations)
    if load_draft:
        _note_acceptance(generations)


def _load(folder: Path, options: _core.LoadOptions) -> _core.Model:
    return loading.load_with_progress(functools.partial(_core.load_model, folder), options)


def _checked_requests(
    arguments: argparse.Namespace,
    folder: Path,
    options: _core.LoadOptions,
    sampling: _core.GenerationOptions,
) -> list[Request[str]]:
    """Finds whatever is wrong with the prompts without the wait for a load."""
    # The other commands need not wait for the tokenizer's imports.
    from narrowgauge._tokenizer import Tokenizer

    model = _core.describe_model(folder, options)
    tokenizer, chat = Tokenizer(folder), not arguments.no_chat
    requests = [
        text_request(prompt, sampling, chat=chat, tokenizer=tokenizer, vocabulary=model.vocabulary)
        for prompt in arguments.prompt
    ]
    _core.check_generation(model, [request.prompt for request in requests], sampling)
    if chat and tokenizer.chat_template is None:
        output.note(
            "note: the prompt is continued, not answered, because the model has no chat template "
            "in tokenizer_config.json or chat_template.jinja"
        )
    return requests


def _draft_loader(arguments: argparse.Namespace) -> Callable[[_core.Device], _core.Model]:
    """Checks the draft before the wait for any load. Every rank has all of it."""
    options = loading.load_options(arguments)
    # These are the model's, and may not suit the draft.
    options.max_context = None
    options.adapter = None
    folder = _locate.find_model(arguments.draft, None)
    _core.describe_model(folder, options)

    def load(device: _core.Device) -> _core.Model:
        options.device = device
        return _load(folder, options)

    return load


def _print(generations: list[Generation[str]]) -> None:
    for number, generation in enumerate(generations, start=1):
        if len(generations) > 1:
            print(f"--- {number} ---")
        for piece in generation:
            print(piece, end="", flush=True)
        print(flush=True)


def _note_speed(generations: list[Generation[str]]) -> None:
    prompt = sum(len(each.prompt_tokens) for each in generations)
    output.note(f"prompt: {prompt} tokens, {prompt / generations[0].prompt_seconds:.1f} tokens/s")

    lengths = [len(each.tokens) for each in generations]
    # Each first token comes with the prompt.
    later = sum(length - 1 for length in lengths if length)
    seconds = max(each.generation_seconds for each in generations)
    speed = f", {later / seconds:.1f} tokens/s" if later else ""
    reasons = [each.finish_reason for each in generations]
    endings = "".join(
        f"; {reasons.count(reason)} of {len(reasons)} {text}" if len(reasons) > 1 else f"; {text}"
        for reason, text in _ENDINGS.items()
        if reason in reasons
    )
    output.note(f"generation: {sum(lengths)} tokens{speed}{endings}")


def _note_acceptance(generations: list[Generation[str]]) -> None:
    proposed = sum(each.proposed_tokens for each in generations)
    accepted = sum(each.accepted_tokens for each in generations)
    rate = f" ({accepted / proposed:.0%})" if proposed else ""
    output.note(f"draft: {accepted} of {proposed} tokens accepted{rate}")
