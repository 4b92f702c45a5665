"""Measure the size, quality and speed of each scheme on this machine."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from narrowgauge import _core, _locate, _options
from narrowgauge._bench import model as bench
from narrowgauge._cli import loading, output, plot, scoring
from narrowgauge._cli.output import Report
from narrowgauge._cli.scoring import cell
from narrowgauge._errors import DeviceError, InvalidArgument
from narrowgauge._model import require_device

_SAMPLES = 4
# The schemes whose group size is a matter of choice.
_GROUPED = ("w4a16", "w4a8-int8", "w4a8-fp8")


@dataclasses.dataclass(frozen=True)
class _Candidate:
    name: str
    folder: Path
    options: _core.LoadOptions


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", help=loading.MODEL_HELP)
    scoring.add_text_flags(parser, samples=_SAMPLES)
    flag(
        "--schemes",
        type=loading.names,
        default=_core.Scheme.names(),
        metavar="S,S",
        help="to round the model to (default: all)",
    )
    flag(
        "--checkpoint",
        action="append",
        default=[],
        metavar="MODEL",
        help="a quantized copy of the model to measure too; may be repeated",
    )
    flag("--plot", type=Path, metavar="FILE", help="draw quality against speed: .svg, .png or .pdf")
    count = functools.partial(flag, type=loading.positive_integer, metavar="N")
    count("--prompt-tokens", default=256, help="the timed prompt's length (default: %(default)s)")
    count("--tokens", default=32, help="to generate after the first (default: %(default)s)")
    count("--repeats", default=3, help="runs to take the median of (default: %(default)s)")
    flag("--head-scheme", metavar="SCHEME", help="for the output head, beside every scheme")
    loading.add_compute_flags(parser)
    loading.add_cache_flag(parser)
    loading.add_revision_flag(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_compare)


def _compare(arguments: argparse.Namespace) -> None:
    if arguments.plot is not None:
        plot.check(arguments.plot)
    common = _options.LoadOptions(
        device=arguments.device,
        dtype=arguments.dtype,
        threads=arguments.threads,
        weight_only=arguments.weight_only,
        math=arguments.math,
        kv_cache=arguments.kv_cache,
    )
    require_device(common.native())
    schemes = _scheme_options(arguments, common)
    folder = _locate.find_model(arguments.model, arguments.revision)
    candidates = [
        _Candidate("as stored", folder, common.native()),
        *(_Candidate(name, folder, options) for name, options in schemes.items()),
        *(
            _Candidate(name, _locate.find_model(name, None), common.native())
            for name in arguments.checkpoint
        ),
    ]

    subjects = [_core.Subject(each.folder, each.options) for each in candidates]
    evaluation = _core.Evaluation(subjects, scoring.as_stored(folder, arguments))
    descriptions = evaluation.descriptions()
    sequences = scoring.read_sequences(arguments, [each.folder for each in candidates], evaluation)
    workload = _workload(arguments, min(descriptions, key=lambda model: model.max_context))
    setting = scoring.announce(evaluation, arguments)
    qualities = scoring.score(evaluation, sequences)

    rows: list[Report] = []
    with loading.progress_bar("timing", unit="scheme") as advance:
        for candidate, model, quality in zip(candidates, descriptions, qualities, strict=False):
            advance(len(rows), len(candidates))
            rows.append(
                {
                    "name": candidate.name,
                    "weight_bytes": model.weight_bytes,
                    **scoring.quality_fields(quality),
                    **_speed_fields(candidate, model, workload),
                }
            )
    report = {
        "model": arguments.model,
        **setting,
        "math": arguments.math,
        "weight_only": arguments.weight_only,
        "kv_cache": arguments.kv_cache,
        "head_scheme": arguments.head_scheme,
        "group_size": arguments.group_size,
        **scoring.text_fields(arguments, sequences, qualities[0]),
        "prompt_tokens": workload.prompt_tokens,
        "generated_tokens": workload.steps,
        "repeats": workload.repeats,
        "schemes": rows,
    }
    output.print_report(report, arguments, _lines)
    if arguments.plot is not None:
        plot.draw(report, arguments.plot)
        output.note(f"wrote {arguments.plot}")


def _scheme_options(
    arguments: argparse.Namespace, common: _options.LoadOptions
) -> dict[str, _core.LoadOptions]:
    """Without "none", since the model as it is stored is always measured."""
    if arguments.group_size is not None and not set(_GROUPED) & set(arguments.schemes):
        raise InvalidArgument(f"--group-size applies only to {', '.join(_GROUPED)}")
    return {
        name: dataclasses.replace(
            common,
            scheme=name,
            head_scheme=arguments.head_scheme,
            group_size=arguments.group_size if name in _GROUPED else None,
        ).native()
        for name in arguments.schemes
        if name != "none"
    }


def _workload(arguments: argparse.Namespace, model: _core.ModelDescription) -> bench.Workload:
    """Shortened to fit a small context."""
    steps = max(1, min(arguments.tokens, model.max_context // 2 - 1))
    length = max(1, min(arguments.prompt_tokens, model.max_context - steps - 1))
    return bench.Workload(prompt_tokens=length, steps=steps, repeats=arguments.repeats)


def _speed_fields(
    candidate: _Candidate, scored: _core.ModelDescription, workload: bench.Workload
) -> Report:
    """Unlike quality, speed needs the whole model in memory."""
    options = candidate.options
    options.device, options.dtype = scored.device, scored.dtype
    try:
        if scored.weight_bytes > (free := _core.free_bytes(scored.device)):
            raise DeviceError(f"it does not fit in the {output.size(free)} that are free")
        model = _core.load_model(candidate.folder, options)
        context = _core.Context(scored.device, options.threads)
        return dataclasses.asdict(bench.measure_model(model, context, workload))
    except DeviceError as error:
        names = (field.name for field in dataclasses.fields(bench.Speed))
        return {**dict.fromkeys(names), "refusal": str(error)}


def _lines(report: Report) -> Iterator[str]:
    yield f"{report['model']}, on {output.device_label(report)}"
    yield "Activations are {dtype}, the cache {kv_cache}, and math is {math}.".format(**report)
    yield f"Quality: {scoring.text_label(report)}, against the model as stored."
    yield "Speed: {prompt_tokens} tokens in, {generated_tokens} out; median of {repeats}.".format(
        **report
    )
    yield ""
    header = (
        "scheme",
        "size",
        "perplexity",
        "KL divergence",
        "top-1",
        "prompt, tokens/s",
        "generation, tokens/s",
    )
    rows = [
        (
            row["name"],
            output.size(row["weight_bytes"]),
            cell(row["perplexity"], ".3f"),
            cell(row["kl_divergence"], ".5f"),
            cell(row["top1_agreement"], ".1%"),
            cell(row["prompt_tokens_per_second"], ".0f"),
            cell(row["generated_tokens_per_second"], ".1f"),
        )
        for row in report["schemes"]
    ]
    yield from output.table([header, *rows], text_columns=1)
    for row in report["schemes"]:
        if "refusal" in row:
            yield f"{row['name']} was not timed: {row['refusal']}"
