"""Write a quantized checkpoint, which other engines load too."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from narrowgauge import _core, _corpus, _kv_cache, _locate, _options, _values
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report
from narrowgauge._errors import InvalidArgument
from narrowgauge._files import is_listed
from narrowgauge._scheme import native_scheme
from narrowgauge._tokenizer import Tokenizer

_SAMPLES = 128
_SEQUENCE_LENGTH = 512
_OPTIONS_OF_ONE_METHOD = {"act_order": "gptq", "smoothing_strength": "smoothquant"}


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", help=loading.MODEL_HELP)
    flag("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    flag("--force", action="store_true", help="replace an earlier output")
    flag("--resume", action="store_true", help="continue an interrupted run")
    loading.add_device_flags(parser)
    loading.add_revision_flag(parser)
    output.add_json_flag(parser)
    _add_format_flags(parser)
    _add_method_flags(parser)
    parser.set_defaults(command=_run)


def _add_format_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("formats")
    flag = group.add_argument
    flag("--scheme", required=True, help=", ".join(_core.Scheme.names()))
    flag("--head-scheme", metavar="SCHEME", help="the same for the output head (default: none)")
    loading.add_scheme_flags(group)
    flag(
        "--skip",
        action="extend",
        type=lambda text: [text] if text.startswith("re:") else text.split(","),
        default=[],
        metavar="PATTERN",
        help="leave these modules as floats: down_proj, layers.0, 'layers.*.mlp' or re:REGEX",
    )
    flag(
        "--override",
        action="append",
        type=_override,
        default=[],
        metavar="PATTERN=SCHEME[:G]",
        help="give these modules another scheme, and perhaps a group size",
    )
    flag(
        "--static-activations",
        action="store_true",
        help="calibrate one scale for each module's input",
    )
    flag(
        "--kv-cache",
        choices=_options.KV_CACHES,
        default="float",
        help="calibrate scales for cached keys and values of this type",
    )


def _add_method_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("methods").add_argument
    flag(
        "--method",
        choices=list(_core.Method.__members__),
        help="(default: gptq with --calibration, and otherwise rtn)",
    )
    flag(
        "--calibration",
        type=Path,
        metavar="FILE",
        help="plain text, or JSON Lines in .jsonl or .json (default: the model writes its own)",
    )
    flag(
        "--samples",
        type=loading.positive_integer,
        metavar="N",
        help=f"of that text (default: up to {_SAMPLES})",
    )
    flag(
        "--seq-len",
        type=loading.positive_integer,
        metavar="N",
        help=f"tokens in each (default: {_SEQUENCE_LENGTH}, or the model's limit)",
    )
    switch = argparse.BooleanOptionalAction
    flag("--clip", action=switch, default=True, help="search for the best scales (default: on)")
    flag(
        "--act-order",
        action=switch,
        help="gptq rounds the largest inputs first (default: on)",
    )
    flag(
        "--smoothing-strength",
        type=float,
        metavar="S",
        help="of smoothquant, from 0 to 1 (default: 0.5)",
    )


def _override(text: str) -> tuple[str, str, int | None]:
    pattern, _, value = text.rpartition("=")
    scheme, has_group, group = value.partition(":")
    if not pattern or (has_group and not group.isdecimal()):
        raise argparse.ArgumentTypeError(
            f"must be like down_proj=w8a16 or layers.0=w4a16:32, but is {text!r}"
        )
    return pattern, scheme, int(group) if has_group else None


def _run(arguments: argparse.Namespace) -> None:
    start = time.perf_counter()
    options = _native_options(arguments)
    source = _locate.find_model(arguments.model, arguments.revision)
    _add_calibration(options, source, arguments)

    quantizer = _core.ModelQuantizer(source, options)
    planned = quantizer.report
    _announce(planned, options)
    with loading.progress_bar("writing calibration text", unit="token") as advance:
        quantizer.write_text(advance)
    with loading.progress_bar("quantizing", unit="block") as advance:
        quantizer.run(advance)

    result = quantizer.report
    for warning in result.warnings[len(planned.warnings) :]:
        output.note(f"warning: {warning}")
    folder = options.output.folder
    report = {
        "output": str(folder),
        "bytes": sum(path.stat().st_size for path in folder.iterdir()),
        "layout": result.layout,
        "method": options.recipe.method.name,
        "schemes": result.schemes,
        "samples": result.samples,
        "tokens": result.tokens,
        "device": result.device.name,
        "dtype": result.dtype,
        "resumed_blocks": result.resumed_parts,
        "unreached_experts": result.unreached_experts,
        "warnings": result.warnings,
        "seconds": time.perf_counter() - start,
    }
    output.print_report(report, arguments, _lines)


def _native_options(arguments: argparse.Namespace) -> _core.QuantizerOptions:
    shared = ("device", "scheme", "head_scheme", "group_size", "weight_only", "dtype", "threads")
    load = _options.LoadOptions(**{name: getattr(arguments, name) for name in shared}).native()
    options = _core.QuantizerOptions()
    options.device, options.dtype, options.threads = load.device, load.dtype, load.threads
    options.output.folder = arguments.output.expanduser().absolute()
    options.output.force = arguments.force
    options.output.resume = arguments.resume

    recipe = options.recipe
    recipe.scheme = load.scheme or _core.Scheme()
    recipe.head_scheme = load.head_scheme or _core.Scheme()
    skips = [(pattern, "none", None) for pattern in arguments.skip]
    recipe.overrides = [
        _core.SchemeOverride(
            _values.text("a pattern", pattern), native_scheme(scheme, group, arguments.weight_only)
        )
        for pattern, scheme, group in arguments.override + skips
    ]
    recipe.method = _core.Method[arguments.method or ("gptq" if arguments.calibration else "rtn")]
    recipe.clip = arguments.clip
    for name, method in _OPTIONS_OF_ONE_METHOD.items():
        if (value := getattr(arguments, name)) is None:
            continue
        if method != recipe.method.name:
            raise InvalidArgument(
                f"--{name.replace('_', '-')} is an option of --method {method}, "
                f"but the method is {recipe.method.name}"
            )
        setattr(recipe, name, value)
    recipe.static_activations = arguments.static_activations
    recipe.cache_codes = _kv_cache.CODES.get(arguments.kv_cache)
    return options


def _add_calibration(
    options: _core.QuantizerOptions, source: Path, arguments: argparse.Namespace
) -> None:
    as_stored = _options.LoadOptions(device="cpu", weight_only=True).native()
    limit = _core.describe_model(source, as_stored).max_context
    count = arguments.samples or _SAMPLES
    length = arguments.seq_len or min(_SEQUENCE_LENGTH, limit)
    if length > limit:
        output.note(f"warning: --seq-len is lowered to the model's context of {limit}")
        length = limit
    if arguments.calibration is None:
        options.own_text.samples, options.own_text.length = count, length
        if is_listed(source / "tokenizer.json"):
            options.own_text.start = Tokenizer(source).start_tokens
        return

    path = arguments.calibration.expanduser()
    if path.is_file() and path.resolve().parent == options.output.folder.resolve():
        raise InvalidArgument(f"{path} lies in the output, and would be deleted with it; move it")
    tokenizer = Tokenizer(source)
    text = _corpus.read_corpus(path, tokenizer)
    samples = _corpus.cut_samples(text, tokenizer, count=count, length=length)
    if not samples:
        raise InvalidArgument(f"{path}: the model's tokenizer makes no tokens of this text")
    if len(samples[0]) < length:
        output.note(f"warning: {path} does not fill even one sample of {length} tokens")
    elif arguments.samples and len(samples) < count:
        output.note(f"warning: {path} fills only {len(samples)} of the {count} samples")
    options.samples = samples


def _announce(planned: _core.QuantizerReport, options: _core.QuantizerOptions) -> None:
    for warning in planned.warnings:
        output.note(f"warning: {warning}")
    hardware = _core.Context(planned.device, options.threads).hardware
    output.note(f"device: {output.device_label(output.device_fields(planned.device, hardware))}")
    if planned.tokens:
        output.note(f"calibration: {planned.tokens} tokens in {planned.samples} samples")
    if planned.resumed_parts:
        output.note(f"resuming after {planned.resumed_parts} of {planned.parts} blocks")


def _lines(report: Report) -> Iterator[str]:
    for scheme, count in report["schemes"].items():
        yield f"{count} {'module' if count == 1 else 'modules'} in {scheme}, by {report['method']}"
    yield (
        f"wrote {output.size(report['bytes'])} to {report['output']}, as {report['layout']}, "
        f"in {report['seconds']:.1f} s"
    )
