"""Show a model's schemes, sizes and kernels, or what keeps it from running."""

import argparse
import dataclasses
from collections.abc import Iterator

from narrowgauge import _core, _locate
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report
from narrowgauge._errors import InvalidArgument
from narrowgauge._linear import kernel_choice

_ROWS = (1, 512)
_NAMES_SHOWN = 3
_FACTS = (
    "architecture",
    "parameters",
    "layers",
    "hidden_size",
    "query_heads",
    "key_value_heads",
    "head_size",
    "experts",
    "experts_per_token",
    "vocabulary",
    "max_context",
    "checkpoint_dtype",
    "dtype",
    "weight_bytes",
    "weight_bytes_per_token",
    "device_reason",
    "warnings",
    "unused_tensors",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help=loading.MODEL_HELP)
    parser.add_argument(
        "--card", help="plan for a GPU that need not be here: h100, a100, l40s or rtx5090"
    )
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

    folder = _locate.find_model(arguments.model, arguments.revision, purpose="inspect")
    checkpoint = _core.describe_checkpoint(folder)
    report = _describe_checkpoint(checkpoint)
    if report["obstacles"]:
        output.print_report(report, arguments, _obstacle_lines)
        return

    model = _core.describe_model(folder, options)
    hardware = hardware or _core.Context(model.device, options.threads).hardware
    report |= {
        **{fact: getattr(model, fact) for fact in _FACTS},
        **output.device_fields(model.device, hardware),
        **output.cache_fields(model),
        "projections": [_describe(projection, hardware) for projection in model.projections],
    }
    output.print_report(report, arguments, _lines)


def _describe_checkpoint(checkpoint: _core.CheckpointDescription) -> Report:
    obstacles = (checkpoint.architecture_obstacle, checkpoint.weights_obstacle)
    quantization = checkpoint.quantization
    advice = []
    if checkpoint.architecture_obstacle and checkpoint.architecture:
        advice.append("`narrowgauge.transformers.from_pretrained` may run this architecture")
        if quantization:
            advice.append("`narrowgauge dequantize` makes a plain checkpoint of any architecture")
    return {
        "architecture": checkpoint.architecture or None,
        "quantization": quantization and _describe_quantization(quantization),
        "obstacles": [obstacle for obstacle in obstacles if obstacle],
        "advice": advice,
    }


def _describe_quantization(quantization: _core.QuantizationSummary) -> Report:
    return {
        "method": quantization.method,
        "formats": [
            {
                "scheme": each.scheme.name,
                **output.scheme_fields(each.scheme),
                "traits": each.traits,
                "modules": each.modules,
            }
            for each in quantization.formats
        ],
        "skipped": quantization.skipped,
        "kv_cache": quantization.kv_cache or None,
    }


def _describe(projection: _core.ProjectionDescription, hardware: _core.Hardware) -> Report:
    return {
        "name": projection.name,
        "count": projection.count,
        "shape": [projection.out_features, projection.in_features],
        "scheme": projection.scheme.name,
        **output.scheme_fields(projection.scheme),
        "element": projection.element,
        "bytes": projection.bytes,
        "kernels": [
            {"rows": rows, **dataclasses.asdict(kernel_choice(projection.explain(rows, hardware)))}
            for rows in _ROWS
        ],
    }


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else shown


def _quantization_rows(quantization: Report | None) -> Iterator[tuple[str, str]]:
    if quantization is None:
        return
    yield "quantization", quantization["method"]
    for each in quantization["formats"]:
        modules = [f"for {_some(each['modules'])}"] if each["modules"] else []
        yield "format", "; ".join([_with_block(each), *each["traits"], *modules])
    if quantization["skipped"]:
        yield "unquantized", _some(quantization["skipped"])
    if quantization["kv_cache"]:
        yield "declared cache", quantization["kv_cache"]


def _with_block(declared: Report) -> str:
    """A scheme's description leaves out what is usual for it, which a reader may not know."""
    if declared["weights"] is None:
        return str(declared["scheme"])
    rows, columns = declared["weights"]["block"]
    if columns == 0:
        block = "per tensor" if rows == 0 else "per channel"
    else:
        block = f"in groups of {columns}" if rows == 1 else f"in blocks of {rows} x {columns}"
    return f"{declared['scheme']}: {declared['weights']['element']} {block}"


def _obstacle_lines(report: Report) -> list[str]:
    rows = [
        ("model", report["architecture"] or "unknown"),
        *_quantization_rows(report["quantization"]),
        *(("cannot run", obstacle) for obstacle in report["obstacles"]),
        *(("however", advice) for advice in report["advice"]),
    ]
    return output.table(rows, text_columns=2)


def _lines(report: Report) -> Iterator[str]:
    facts = {
        "model": "{architecture}, {parameters:,} parameters, stored as {checkpoint_dtype}",
        "shape": "{layers} layers of {hidden_size}, vocabulary {vocabulary}, context {max_context}",
        "heads": "{query_heads} query and {key_value_heads} key/value, of size {head_size}",
        "experts": "{experts_per_token} of {experts} for each token",
        "device": "{label}; {device_reason}" if report["device_reason"] else "{label}",
        "activations": "{dtype}",
        "weights": output.size(report["weight_bytes"]),
        "cache": output.cache_label(report),
    }
    if not report["experts"]:
        del facts["experts"]
    label = output.device_label(report)
    rows = [(name, text.format(**report, label=label)) for name, text in facts.items()]
    yield from output.table([*rows, *_quantization_rows(report["quantization"])], text_columns=2)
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
