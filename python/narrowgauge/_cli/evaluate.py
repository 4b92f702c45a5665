"""Measure perplexity on a text, and how far a model is from another."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from narrowgauge import _core, _locate
from narrowgauge._cli import loading, output, scoring
from narrowgauge._cli.output import Report
from narrowgauge._cli.scoring import cell
from narrowgauge._errors import Error, InvalidArgument
from narrowgauge._model import require_device

_WORST_LAYERS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", help=loading.MODEL_HELP)
    scoring.add_text_flags(parser)
    flag("--against", metavar="MODEL", help="the reference, which runs as it is stored")
    flag("--layers", action="store_true", help="show each layer's error against the reference")
    loading.add_load_flags(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_evaluate)


def _evaluate(arguments: argparse.Namespace) -> None:
    options = loading.load_options(arguments)
    require_device(options)
    against = _reference_name(arguments)
    folders = [_locate.find_model(arguments.model, arguments.revision)]
    reference = None
    if against is not None:
        folders.append(_find_reference(against, arguments, folders[0]))
        reference = scoring.as_stored(folders[1], arguments)

    evaluation = _core.Evaluation([_core.Subject(folders[0], options)], reference)
    sequences = scoring.read_sequences(arguments, folders, evaluation)
    setting = scoring.announce(evaluation, arguments)
    (quality,) = scoring.score(evaluation, sequences, arguments.layers)

    figures = scoring.quality_fields(quality)
    report = {
        "model": arguments.model,
        "against": against,
        **setting,
        **scoring.text_fields(arguments, sequences, quality),
        **figures,
    }
    if arguments.layers:
        report["layers"] = [_layer_fields(layer) for layer in quality.layers]
    output.print_report(report, arguments, _lines)
    if None in figures.values():
        raise Error(
            f"some logits are not finite in {setting['dtype']}; "
            "`narrowgauge verify` names the layer where that starts"
        )


def _reference_name(arguments: argparse.Namespace) -> str | None:
    """Errors by layer are by default those that the flags cause."""
    name: str | None = arguments.against
    if name is not None or not arguments.layers:
        return name
    changes = (
        arguments.scheme or arguments.head_scheme or arguments.adapter or arguments.weight_only
    )
    if not changes and (arguments.kv_cache, arguments.math) == ("float", "exact"):
        raise InvalidArgument(
            "--layers compares two models: give --against, or a flag such as --scheme "
            "that changes this one"
        )
    return str(arguments.model)


def _find_reference(name: str, arguments: argparse.Namespace, model: Path) -> Path:
    return model if name == arguments.model else _locate.find_model(name, None)


def _layer_fields(layer: _core.LayerError) -> Report:
    return {
        "name": layer.name,
        "own_error": scoring.finite(layer.own),
        "accumulated_error": scoring.finite(layer.accumulated),
    }


def _lines(report: Report) -> Iterator[str]:
    model, against = report["model"], report["against"]
    reference = "itself as stored" if against == model else against
    yield model if against is None else f"{model} against {reference}"
    yield scoring.text_label(report)
    yield ""
    rows = [("perplexity", cell(report["perplexity"], ".4f"))]
    if against is not None:
        rows += [
            ("perplexity of the reference", cell(report["reference_perplexity"], ".4f")),
            ("KL divergence", cell(report["kl_divergence"], ".4g")),
            ("KL divergence, 99th percentile", cell(report["kl_divergence_p99"], ".4g")),
            ("top-1 agreement", cell(report["top1_agreement"], ".2%")),
        ]
    yield from output.table(rows, text_columns=1)
    if "layers" in report:
        yield ""
        yield from _layer_lines(report["layers"])


def _layer_lines(layers: list[Report]) -> Iterator[str]:
    rows = [
        (layer["name"], cell(layer["own_error"], ".2%"), cell(layer["accumulated_error"], ".2%"))
        for layer in layers
    ]
    yield from output.table([("layer", "own error", "accumulated"), *rows], text_columns=1)
    erring = [layer for layer in layers if layer["own_error"]]
    worst = sorted(erring, key=lambda layer: -layer["own_error"])[:_WORST_LAYERS]
    if worst:
        yield ""
        yield f"The largest errors arise in {', '.join(layer['name'] for layer in worst)}."
