"""Check each layer against the reference back end, and name the first that diverges."""

import argparse
import functools
import math
from collections.abc import Iterator

from narrowgauge import _core, _locate
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report
from narrowgauge._errors import Error
from narrowgauge._model import require_device

# More than a page of the cache.
_TOKENS = 72


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=loading.MODEL_HELP)
    parser.add_argument(
        "--tokens",
        type=loading.positive_integer,
        metavar="N",
        help=f"random tokens to run (default: {_TOKENS})",
    )
    loading.add_load_flags(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_verify)


def _verify(arguments: argparse.Namespace) -> None:
    options = loading.load_options(arguments)
    require_device(options)
    folder = _locate.find_model(arguments.model, arguments.revision)
    model = loading.load_with_progress(functools.partial(_core.load_model, folder), options)
    description = model.description
    tokens = arguments.tokens or min(_TOKENS, description.max_context)
    with loading.progress_bar("verifying", unit="block") as advance:
        options.progress = advance
        checks = _core.verify_model(model, folder, options, tokens)

    first = next((check for check in checks if check.diverges), None)
    report = {
        "device": description.device.name,
        "dtype": description.dtype,
        "tokens": tokens,
        "first_divergence": None if first is None else first.name,
        "layers": [_describe(check) for check in checks],
    }
    output.print_report(report, arguments, _lines)
    if first is not None:
        raise Error(_explain(first, description.dtype))


def _describe(check: _core.LayerCheck) -> Report:
    def deviation(of: _core.Deviation) -> Report:
        return {"error": of.error if math.isfinite(of.error) else None, "tolerance": of.tolerance}

    return {
        "name": check.name,
        "diverges": check.diverges,
        "median": deviation(check.median),
        "worst": {**deviation(check.worst), "token": check.worst_token},
    }


def _explain(check: _core.LayerCheck, dtype: str) -> str:
    worst_token = f"token {check.worst_token}"
    if not check.reference_is_finite:
        return f"{check.name} overflows {dtype} at {worst_token}, on the reference too"
    token, deviation = (
        (worst_token, check.worst)
        if check.worst.is_excessive
        else ("the median token", check.median)
    )
    return (
        f"{check.name} diverges from the reference: the error of {token} is "
        f"{deviation.error:.1e}, and {deviation.tolerance:.1e} is allowed"
    )


def _cells(deviation: Report) -> tuple[str, str]:
    error = math.inf if deviation["error"] is None else deviation["error"]
    return f"{error:.1e}", f"{deviation['tolerance']:.1e}"


def _lines(report: Report) -> Iterator[str]:
    header = ("layer", "result", "median error", "allowed", "worst error", "allowed")
    rows = [
        (
            layer["name"],
            "DIVERGES" if layer["diverges"] else "agrees",
            *_cells(layer["median"]),
            *_cells(layer["worst"]),
        )
        for layer in report["layers"]
    ]
    yield from output.table([header, *rows], text_columns=2)
    if report["first_divergence"] is None:
        yield ""
        yield f"All {len(rows)} layers agree with the reference on {report['tokens']} tokens."
