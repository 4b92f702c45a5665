"""Time a whole mixture of SwiGLU experts, with its routing, in each scheme."""

import argparse
import dataclasses
from collections.abc import Iterator

from tqdm import tqdm

from narrowgauge import _bench, _core, _scheme
from narrowgauge._bench import linear, moe
from narrowgauge._cli import loading, output
from narrowgauge._cli.bench import comparison
from narrowgauge._cli.bench.chart import Bar, Chart
from narrowgauge._cli.output import Report

_SCHEMES = ("none", "w8a8-fp8", "w4a16")
_GPU_MODELS = ("mixtral-8x7b", "qwen3-30b")
_HOST_MODELS = ("qwen3-30b",)
_GPU_TOKENS = (1, 16, 256, 4096)
_HOST_TOKENS = (1, 16)
_PEER = "peer"

# For a scheme and a subject, the seconds at each number of tokens.
_Seconds = dict[tuple[str, str], list[float | None]]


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
        yield from _table(seconds, report["tokens"])
    if report["missing_peer"]:
        yield f"- torch: {report['missing_peer']}"


def _sections(report: Report) -> Iterator[tuple[str, _Seconds]]:
    for shape in report["shapes"]:
        seconds: _Seconds = {}
        for each in report["measurements"]:
            if each["shape"] == shape:
                key = each["scheme"] or _PEER, each["subject"]
                seconds.setdefault(key, []).append(each["seconds"])
        yield "{} experts, {} a token, H = {}, F = {}".format(*shape), seconds


def _table(seconds: _Seconds, token_counts: list[int]) -> list[str]:
    labels = {linear.FLOOR: "floor: reading the experts in use"}
    heading = ("scheme", "", *(f"T={tokens}" for tokens in token_counts))
    body = [
        (scheme, labels.get(subject, subject), *map(output.microseconds, cells))
        for (scheme, subject), cells in seconds.items()
    ]
    return output.table([heading, *body], text_columns=2)


def charts(report: Report) -> Iterator[Chart]:
    missing = {"torch": Bar(None, is_peer=True)} if report["missing_peer"] else {}
    for title, seconds in _sections(report):
        panels = {
            f"T={tokens}": {**_bars(seconds, index), **missing}
            for index, tokens in enumerate(report["tokens"])
        }
        yield Chart(title, panels)


def _bars(seconds: _Seconds, index: int) -> dict[str, Bar]:
    bars = {}
    for (scheme, subject), cells in seconds.items():
        if subject == linear.OURS:
            bars[scheme] = Bar(cells[index], seconds[scheme, linear.FLOOR][index])
        elif subject != linear.FLOOR:
            label = subject if scheme == _PEER else f"{scheme}: {subject}"
            bars[label] = Bar(cells[index], is_peer=True)
    return bars
