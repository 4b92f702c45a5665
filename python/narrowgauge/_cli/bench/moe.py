"""Time a whole mixture of SwiGLU experts, with its routing, in each scheme."""

import argparse
import dataclasses
from collections.abc import Iterator

from tqdm import tqdm

from narrowgauge import _bench, _core, _scheme
from narrowgauge._bench import moe
from narrowgauge._cli import loading, output
from narrowgauge._cli.bench import by_scheme, comparison
from narrowgauge._cli.bench.chart import Chart
from narrowgauge._cli.output import Report

_SCHEMES = ("none", "w8a8-fp8", "w4a16")
_GPU_MODELS = ("mixtral-8x7b", "qwen3-30b")
_HOST_MODELS = ("qwen3-30b",)
_GPU_TOKENS = (1, 16, 256, 4096)
_HOST_TOKENS = (1, 16)


def _shape(text: str) -> moe.Shape:
    extents = loading.positive_integers(text)
    if len(extents) != len(moe.Shape._fields):
        raise argparse.ArgumentTypeError(f"must be four numbers, E,K,H,F, but is {text!r}")
    return moe.Shape(*extents)


def configure(parser: argparse.ArgumentParser) -> None:
    shapes = parser.add_mutually_exclusive_group()
    shapes.add_argument(
        "--model",
        choices=moe.MODELS,
        action="append",
        help="whose routed experts to time; may be repeated "
        "(default: qwen3-30b, and on a GPU mixtral-8x7b)",
    )
    shapes.add_argument(
        "--shape",
        type=_shape,
        action="append",
        metavar="E,K,H,F",
        help="experts, how many a token takes, hidden size and width; may be repeated",
    )
    flag = parser.add_argument
    flag(
        "--scheme",
        type=loading.names,
        action="extend",
        metavar="S,...",
        help=f"any of {', '.join(_core.Scheme.names())} (default: {','.join(_SCHEMES)})",
    )
    flag(
        "--tokens",
        type=loading.positive_integers,
        action="extend",
        metavar="T,...",
        help="(default: 1,16,256,4096 on a GPU, 1,16 on a CPU)",
    )
    comparison.add_peers_flag(parser, "time torch._grouped_mm too")
    loading.add_compute_flags(parser)


def measure(arguments: argparse.Namespace) -> Report:
    names = arguments.scheme or _SCHEMES
    schemes = [_scheme.native_scheme(n, arguments.group_size, arguments.weight_only) for n in names]
    run = comparison.Comparison(arguments)
    device, context = run.device, run.context
    models = arguments.model or (_HOST_MODELS if device.is_host else _GPU_MODELS)
    workload = moe.Workload(
        shapes=list(dict.fromkeys(arguments.shape or [moe.MODELS[name] for name in models])),
        tokens=sorted(set(arguments.tokens or (_HOST_TOKENS if device.is_host else _GPU_TOKENS))),
        dtype=run.dtype,
        math=arguments.math,
    )

    cases = list(moe.make_cases(workload, {scheme.name: scheme for scheme in schemes}.values()))
    _core.prepare_moe(context, cases)
    measurements: list[moe.Measurement] = []
    for case in tqdm(cases, desc="timing", unit="layer", leave=False, disable=None):
        measurements += moe.measure_case(context, case, beside_linear=device.is_host)
    absence = _bench.why_absent("torch") if arguments.peers else None
    if arguments.peers and not absence:
        output.note("timing the peer")
        measurements += moe.measure_peer(device, workload, context.hardware.processors)

    return {
        **output.device_fields(device, context.hardware),
        **dataclasses.asdict(workload),
        "schemes": {scheme.name: output.scheme_fields(scheme) for scheme in schemes},
        "measurements": [dataclasses.asdict(each) for each in measurements],
        "missing_peer": absence,
    }


def lines(report: Report) -> Iterator[str]:
    device = output.device_label(report)
    yield f"Microseconds a call on {device}, with {report['dtype']} input and output."
    for title, seconds in _sections(report):
        yield ""
        yield title
        yield from by_scheme.table(seconds, _sizes(report), floor="reading the experts in use")
    if report["missing_peer"]:
        yield f"- torch: {report['missing_peer']}"


def _sizes(report: Report) -> list[str]:
    return [f"T={tokens}" for tokens in report["tokens"]]


def _sections(report: Report) -> Iterator[tuple[str, by_scheme.Seconds]]:
    for shape in report["shapes"]:
        seconds: by_scheme.Seconds = {}
        for each in report["measurements"]:
            if each["shape"] == shape:
                key = each["scheme"] or by_scheme.PEER, each["subject"]
                seconds.setdefault(key, []).append(each["seconds"])
        yield "{} experts, {} a token, H = {}, F = {}".format(*shape), seconds


def charts(report: Report) -> Iterator[Chart]:
    missing: by_scheme.Seconds = {}
    if report["missing_peer"]:
        missing[by_scheme.PEER, "torch"] = [None] * len(report["tokens"])
    for title, seconds in _sections(report):
        yield Chart(title, by_scheme.panels(seconds | missing, _sizes(report)))
