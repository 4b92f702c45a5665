"""What `eval` and `compare` share: the text, the run, and the figures of quality."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from narrowgauge import _core, _corpus, _options
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report
from narrowgauge._errors import InvalidArgument
from narrowgauge._files import is_listed
from narrowgauge._tokenizer import Tokenizer

_SEQUENCE_LENGTH = 2048
# Enough text to tell two tokenizers apart.
_PROBE_CHARACTERS = 20_000


def add_text_flags(parser: argparse.ArgumentParser, samples: int | None = None) -> None:
    flag = parser.add_argument
    flag("--text", type=Path, required=True, metavar="FILE", help="plain text or JSON Lines")
    flag(
        "--samples",
        type=loading.positive_integer,
        default=samples,
        metavar="N",
        help=f"sequences to take, spread over the text (default: {samples or 'all of it'})",
    )
    flag(
        "--seq-len",
        type=loading.positive_integer,
        metavar="N",
        help=f"tokens in each (default: {_SEQUENCE_LENGTH}, or the model's context if less)",
    )


def as_stored(folder: Path, arguments: argparse.Namespace) -> _core.Subject:
    """A reference, which none of the flags that change a model's results apply to."""
    return _core.Subject(folder, _options.LoadOptions(threads=arguments.threads).native())


def read_sequences(
    arguments: argparse.Namespace, folders: Sequence[Path], evaluation: _core.Evaluation
) -> list[list[int]]:
    """By the tokenizer of the first folder that has one."""
    with_tokenizer = [each for each in folders if is_listed(each / "tokenizer.json")]
    first, *others = with_tokenizer or folders[:1]
    tokenizer = Tokenizer(first)
    text = _corpus.read_corpus(arguments.text.expanduser(), tokenizer)
    probe = text[:_PROBE_CHARACTERS]
    for other in dict.fromkeys(others):
        if Tokenizer(other).encode(probe, False) != tokenizer.encode(probe, False):
            raise InvalidArgument(
                f"{first} and {other} have different tokenizers, so they cannot be compared"
            )

    context = min(model.max_context for model in evaluation.descriptions())
    length = arguments.seq_len or min(_SEQUENCE_LENGTH, context)
    if not 2 <= length <= context:
        raise InvalidArgument(
            f"--seq-len must be from 2 to the model's context of {context}, but is {length}"
        )
    if arguments.samples is None:
        sequences = _corpus.cut_all(text, tokenizer, length=length)
    else:
        sequences = _corpus.cut_samples(text, tokenizer, count=arguments.samples, length=length)
    return [each for each in sequences if len(each) > 1]


def announce(evaluation: _core.Evaluation, arguments: argparse.Namespace) -> Report:
    """Prints the models' warnings and the device. Returns the report's fields about those."""
    models = evaluation.descriptions()
    for warning in dict.fromkeys(each for model in models for each in model.warnings):
        output.note(f"warning: {warning}")
    device = models[0].device
    fields = output.device_fields(device, _core.Context(device, arguments.threads or 0).hardware)
    output.note(f"device: {output.device_label(fields)}")
    return {**fields, "dtype": models[0].dtype}


def score(
    evaluation: _core.Evaluation, sequences: list[list[int]], by_layer: bool = False
) -> list[_core.Quality]:
    options = _core.EvaluationOptions()
    options.by_layer = by_layer
    with loading.progress_bar("scoring", unit="part") as advance:
        options.progress = advance
        return evaluation.run(sequences, options)


def text_fields(
    arguments: argparse.Namespace, sequences: list[list[int]], quality: _core.Quality
) -> Report:
    return {
        "text": str(arguments.text),
        "sequences": len(sequences),
        "sequence_length": max(map(len, sequences)),
        "tokens": quality.tokens,
    }


def text_label(report: Report) -> str:
    """Of a report that has the `text_fields`."""
    count = "1 sequence" if report["sequences"] == 1 else f"{report['sequences']} sequences"
    return "{tokens} tokens of {text}, in {count} of up to {sequence_length}".format(
        count=count, **report
    )


def quality_fields(quality: _core.Quality) -> Report:
    fields = {"perplexity": quality.perplexity}
    if (agreement := quality.agreement) is not None:
        fields |= {
            "reference_perplexity": agreement.reference_perplexity,
            "kl_divergence": agreement.divergence,
            "kl_divergence_p99": agreement.divergence_p99,
            "top1_agreement": agreement.top1,
        }
    return {name: finite(value) for name, value in fields.items()}


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None


def cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
