"""Show a model's schemes and sizes, and the kernel that each layer gets."""

import argparse
import dataclasses
from collections.abc import Iterator

from narrowgauge import _core, _locate
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report
from narrowgauge._errors import InvalidArgument
from narrowgauge._linear import kernel_choice

_ROWS = (1, 512)
_FACTS = (
    "architecture",
    "parameters",
    "layers",
    "hidden_size",
    "query_heads",
    "key_value_heads",
    "head_size",
    "vocabulary",
    "max_context",
    "checkpoint_dtype",
    "dtype",
    "weight_bytes",
    "weight_bytes_per_token",
    "cache_bytes_per_token",
    "device_reason",
    "warnings",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=loading.MODEL_HELP)
    parser.add_argument("--card", help="plan for a GPU that need not be here: h100 or a100")
    loading.add_load_flags(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_inspect)


def _inspect(arguments: argparse.Namespace) -> None:
    options = loading.load_options(arguments)
    hardware = None
    if arguments.card is not None:
        if options.device is not None and options.device.is_host:
            raise InvalidArgument(f"--card describes a GPU, but --device is {arguments.device}")
        hardware = _core.Hardware.named(arguments.card)
        options.device = _core.Device.named("cuda")

    model = _core.describe_model(_locate.find_model(arguments.model, arguments.revision), options)
    hardware = hardware or _core.Context(model.device, options.threads).hardware
    report = {
        **{fact: getattr(model, fact) for fact in _FACTS},
        "device": output.device_label(model.device, hardware),
        "projections": [_describe(projection, hardware) for projection in model.projections],
    }
    output.print_report(report, arguments, _lines)


def _describe(projection: _core.ProjectionDescription, hardware: _core.Hardware) -> Report:
    return {
        "name": projection.name,
        "count": projection.count,
        "shape": [projection.out_features, projection.in_features],
        "scheme": projection.scheme.name,
        "element": projection.element,
        "bytes": projection.bytes,
        "kernels": [
            {"rows": rows, **dataclasses.asdict(kernel_choice(projection.explain(rows, hardware)))}
            for rows in _ROWS
        ],
    }


def _lines(report: Report) -> Iterator[str]:
    facts = {
        "model": "{architecture}, {parameters:,} parameters, stored as {checkpoint_dtype}",
        "shape": "{layers} layers of {hidden_size}, vocabulary {vocabulary}, context {max_context}",
        "heads": "{query_heads} query and {key_value_heads} key/value, of size {head_size}",
        "device": "{device}; {device_reason}" if report["device_reason"] else "{device}",
        "activations": "{dtype}",
        "weights": output.size(report["weight_bytes"]),
        "cache": f"{output.size(report['cache_bytes_per_token'])} a token",
    }
    yield from output.table([(name, text.format(**report)) for name, text in facts.items()], 2)
    yield ""
    yield from _projection_table(report["projections"])
    yield from _refusals(report["projections"])
    yield from (f"warning: {warning}" for warning in report["warnings"])


def _projection_table(projections: list[Report]) -> list[str]:
    kernel_headings = (f"kernel, M={rows}" for rows in _ROWS)
    rows = [("layer", "scheme", "stored", *kernel_headings, "count", "N x K", "each")]
    for projection in projections:
        rows.append(
            (
                projection["name"],
                projection["scheme"],
                projection["element"],
                *(choice["kernel"] for choice in projection["kernels"]),
                str(projection["count"]),
                "{} x {}".format(*projection["shape"]),
                output.size(projection["bytes"]),
            )
        )
    return output.table(rows, text_columns=3 + len(_ROWS))


def _refusals(projections: list[Report]) -> Iterator[str]:
    """Each reason once, with the layers that it applies to."""
    layers: dict[tuple[int, str, str], list[str]] = {}
    for projection in projections:
        for choice in projection["kernels"]:
            for kernel, reason in choice["refusals"].items():
                layers.setdefault((choice["rows"], kernel, reason), []).append(projection["name"])
    if layers:
        yield ""
    for (rows, kernel, reason), names in sorted(layers.items()):
        yield f"At M={rows}, {kernel} refuses {', '.join(names)}: {reason}"
