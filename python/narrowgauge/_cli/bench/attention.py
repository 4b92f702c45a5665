"""Time causal attention over a paged cache, for prompts and for generation."""

import argparse
import dataclasses
from collections.abc import Iterator

from narrowgauge import _core, _kv_cache, _options
from narrowgauge._cli import loading
from narrowgauge._cli.bench import comparison
from narrowgauge._cli.bench.chart import Chart
from narrowgauge._cli.output import Report

_Three = tuple[int, int, int]

# The first and the last of each are also those of the variants.
_GPU_BATCHES = [(4, 2048, 2048), (1, 8192, 8192), (1, 1, 8192), (64, 1, 4096)]
_CPU_BATCHES = [(1, 1024, 1024), (1, 1, 8192), (16, 1, 1024)]


@dataclasses.dataclass(frozen=True)
class _Case:
    """Each field has a flag."""

    batch: _Three
    ragged: bool = False
    heads: _Three = (32, 8, 128)
    kv_cache: str = "float"
    latent: int | None = None
    math: str = "exact"


def _three_integers(text: str) -> tuple[int, ...]:
    numbers = loading.positive_integers(text)
    if len(numbers) != 3:
        raise argparse.ArgumentTypeError(f"must be three numbers, but is {text!r}")
    return tuple(numbers)


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "--batch",
        type=_three_integers,
        action="append",
        metavar="S,N,K",
        help="S sequences, each with N new tokens among K in all; may be repeated",
    )
    flag("--ragged", action="store_true", help="spread the lengths exponentially, with mean K")
    flag(
        "--heads",
        type=_three_integers,
        metavar="H,HK,D",
        help="query heads, key/value heads and their size (default: 32,8,128)",
    )
    flag(
        "--kv-cache",
        choices=_options.KV_CACHES,
        help="the type of cached keys and values (default: float, that of the activations)",
    )
    flag(
        "--latent",
        type=loading.positive_integer,
        metavar="DV",
        help="take a key's first DV channels as its value",
    )
    flag("--math", choices=("exact", "fast"), help="fast permits fp8 products over an fp8 cache")
    flag("--kernel", default="", help="force a kernel")
    comparison.add_flags(parser, peers_help="time torch too, on keys that are not paged")


def measure(arguments: argparse.Namespace) -> Report:
    run = comparison.Comparison(arguments)
    cases = _chosen_cases(arguments, _CPU_BATCHES if run.device.is_host else _GPU_BATCHES)
    entries = [_entry(case, run.dtype, arguments.kernel) for case in cases]

    def time_peers() -> comparison.Seconds:
        from narrowgauge._bench import torch_attention

        return {
            name: [torch_attention.time(run.device, entry, backend) for entry in entries]
            for name, backend in torch_attention.backends(run.device).items()
        }

    ours = [_core.time_attention(run.context, entry) for entry in entries]
    report = run.measure(ours, [entry.operand_bytes for entry in entries], time_peers)
    return {**report, "cases": [dataclasses.asdict(case) for case in cases]}


def _chosen_cases(arguments: argparse.Namespace, usual_batches: list[_Three]) -> list[_Case]:
    """If no flag describes a case, the usual batches are followed by variants of two."""
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(_Case)}
    given = {name: value for name, value in flags.items() if value}
    if given:
        return [_Case(**{**given, "batch": batch}) for batch in arguments.batch or usual_batches]
    prefill, decode = usual_batches[0], usual_batches[-1]
    return [
        *map(_Case, usual_batches),
        _Case(prefill, kv_cache="fp8"),
        _Case(prefill, kv_cache="fp8", math="fast"),
        _Case(decode, ragged=True),
        *(_Case(decode, kv_cache=codes) for codes in _kv_cache.CODES),
        _Case(decode, heads=(128, 1, 576), latent=512),  # DeepSeek-V3
    ]


def _entry(case: _Case, dtype: str, kernel: str) -> _core.AttentionCase:
    entry = _core.AttentionCase()
    entry.sequences, entry.new_tokens, entry.keys = case.batch
    entry.ragged = case.ragged
    entry.heads = _core.Heads(*case.heads, case.latent)
    entry.dtype = dtype
    entry.codes = _kv_cache.CODES.get(case.kv_cache)
    entry.latent = case.latent is not None
    entry.math = _core.Math[case.math]
    entry.kernel = kernel
    return entry


def _labels(report: Report) -> list[list[str]]:
    return [
        [
            "{} x {}/{}".format(*case["batch"]) + (", ragged" if case["ragged"] else ""),
            "{}/{} x {}".format(*case["heads"]),
            case["kv_cache"]
            + (f", latent {case['latent']}" if case["latent"] else "")
            + (", fast" if case["math"] == "fast" else ""),
        ]
        for case in report["cases"]
    ]


def lines(report: Report) -> Iterator[str]:
    return comparison.lines(report, ["sequences x new/all", "heads", "cache"], _labels(report))


def charts(report: Report) -> Iterator[Chart]:
    title = "Attention: sequences x new/all tokens, heads, cache"
    yield comparison.chart(report, title, _labels(report))
