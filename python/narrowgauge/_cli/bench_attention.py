"""Time causal attention over a paged cache, for prompts and for generation."""

import argparse
from collections.abc import Iterator

from narrowgauge import _bench, _core, _values
from narrowgauge._cli import loading, output
from narrowgauge._cli.output import Report

_LABELS = {"floor": "floor: reading the operands"}
_GPU_BATCHES = [[4, 2048, 2048], [1, 8192, 8192], [1, 1, 8192], [64, 1, 4096]]
_CPU_BATCHES = [[1, 1024, 1024], [1, 1, 8192], [16, 1, 1024]]


def _three_integers(text: str) -> list[int]:
    numbers = loading.positive_integers(text)
    if len(numbers) != 3:
        raise argparse.ArgumentTypeError(f"must be three numbers, but is {text!r}")
    return numbers


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag(
        "--batch",
        type=_three_integers,
        action="append",
        metavar="S,N,K",
        help="S sequences, each with N new tokens among K in all; may be repeated",
    )
    flag(
        "--heads",
        type=_three_integers,
        default=[32, 8, 128],
        metavar="H,HK,D",
        help="query heads, key/value heads and their size (default: 32,8,128)",
    )
    flag("--kernel", default="", help="force a kernel")
    flag(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time torch's attention too, on keys that are not paged",
    )
    loading.add_device_flags(parser)
    output.add_json_flag(parser)
    parser.set_defaults(command=_bench_attention)


def _bench_attention(arguments: argparse.Namespace) -> None:
    device = _bench.choose_device(arguments.device)
    context = _core.Context(device, _values.thread_count(arguments.threads))
    dtype = arguments.dtype or ("float32" if device.is_host else "bfloat16")
    batches = arguments.batch or (_CPU_BATCHES if device.is_host else _GPU_BATCHES)
    cases = [_case(batch, arguments, dtype) for batch in batches]

    ours = [_core.time_attention(context, case) for case in cases]
    floor = [_core.read_seconds(context, case.operand_bytes) for case in cases]
    seconds: dict[str, list[float] | list[float | None]] = {"floor": floor, "narrowgauge": ours}
    absence = _bench.why_absent("torch") if arguments.peers else None
    if arguments.peers and not absence:
        from narrowgauge._bench import torch_attention

        output.note("timing the peers")
        for name, backend in torch_attention.backends(device).items():
            seconds[name] = [torch_attention.time(device, case, backend) for case in cases]

    report = {
        **output.device_fields(device, context.hardware),
        "dtype": dtype,
        "heads": arguments.heads,
        "batches": batches,
        "seconds": seconds,
        "missing_peer": absence,
    }
    output.print_report(report, arguments, _lines)


def _case(batch: list[int], arguments: argparse.Namespace, dtype: str) -> _core.AttentionCase:
    case = _core.AttentionCase()
    case.sequences, case.new_tokens, case.keys = batch
    case.heads.query, case.heads.key_value, case.heads.size = arguments.heads
    case.dtype = dtype
    case.kernel = arguments.kernel
    return case


def _lines(report: Report) -> Iterator[str]:
    heads = "{} query and {} key/value heads of {}".format(*report["heads"])
    yield f"Microseconds a call on {output.device_label(report)}, in {report['dtype']}: {heads}."
    yield ""
    heading = ("sequences x new/all", *("{} x {}/{}".format(*each) for each in report["batches"]))
    body = [
        (_LABELS.get(subject, subject), *(f"{each * 1e6:.1f}" if each else "-" for each in seconds))
        for subject, seconds in report["seconds"].items()
    ]
    yield from output.table([heading, *body], text_columns=1)
    if report["missing_peer"]:
        yield f"- torch: {report['missing_peer']}"
