"""Time a prompt and generation, on a checkpoint or on random weights."""

import argparse
import dataclasses
import functools
import shlex
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from narrowgauge import _bench, _core, _locate
from narrowgauge._bench import model as bench
from narrowgauge._cli import loading, output
from narrowgauge._cli.bench.chart import Bar, Chart
from narrowgauge._cli.output import Report
from narrowgauge._errors import first_line
from narrowgauge._model import require_device


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", help=loading.MODEL_HELP)
    source.add_argument(
        "--random",
        choices=_core.random_model_names(),
        help="random weights of this shape (default: llama-3.1-8b on a GPU, llama-3.2-1b on a CPU)",
    )
    count = functools.partial(parser.add_argument, type=loading.positive_integer, metavar="N")
    count("--prompt-tokens", default=256, help="the prompt's length (default: %(default)s)")
    count("--tokens", default=32, help="to generate after the first (default: %(default)s)")
    count("--batch", default=1, help="sequences that run together (default: %(default)s)")
    count("--repeats", default=3, help="runs to take the median of (default: %(default)s)")
    parser.add_argument(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="time transformers too, which needs memory for the unquantized model, "
        "and on a CPU llama.cpp",
    )
    parser.add_argument(
        "--llama-bench",
        type=shlex.split,
        metavar="COMMAND",
        help="time llama.cpp, by this program and flags (default with --peers: llama-bench)",
    )
    loading.add_load_flags(parser)


def measure(arguments: argparse.Namespace) -> Report:
    options = loading.load_options(arguments)
    require_device(options)
    if arguments.model is None:
        folder = None
        name = arguments.random or _bench.default_model(_bench.choose_device(arguments.device))
        load = functools.partial(_core.make_random_model, name)
    else:
        folder = _locate.find_model(arguments.model, arguments.revision)
        name = arguments.model
        load = functools.partial(_core.load_model, folder)

    model = loading.load_with_progress(load, options)
    description = model.description
    context = _core.Context(description.device, options.threads)
    workload = bench.Workload(
        prompt_tokens=arguments.prompt_tokens,
        steps=arguments.tokens,
        repeats=arguments.repeats,
        batch=arguments.batch,
    )
    speed = bench.measure_model(model, context, workload)
    read_rate = bench.measure_read_rate(description, context)
    floor = workload.batch * read_rate / description.weight_bytes_per_token

    report = {
        "model": name,
        "random_weights": folder is None,
        **output.device_fields(description.device, context.hardware),
        "dtype": description.dtype,
        **output.cache_fields(description),
        "scheme": description.projections[0].scheme.name,
        "head_scheme": description.projections[-1].scheme.name,
        "schemes": {
            each.scheme.name: output.scheme_fields(each.scheme) for each in description.projections
        },
        "math": arguments.math,
        "batch": workload.batch,
        "prompt_tokens": workload.prompt_tokens,
        "generated_tokens": workload.steps,
        "repeats": workload.repeats,
        **dataclasses.asdict(speed),
        "weight_bytes_per_token": description.weight_bytes_per_token,
        "read_bytes_per_second": read_rate,
        "floor_tokens_per_second": floor,
        "share_of_floor": speed.generated_tokens_per_second / floor,
        "peers": {},
    }
    threads = context.hardware.processors
    if arguments.llama_bench or (arguments.peers and description.device.is_host):
        command = arguments.llama_bench or ["llama-bench"]
        report["peers"]["llama.cpp"] = _llama_cpp(description, command, workload, threads)
    if arguments.peers:
        report["peers"]["transformers"] = _transformers(description, folder, workload, threads)
    return report


def _llama_cpp(
    description: _core.ModelDescription, command: list[str], workload: bench.Workload, threads: int
) -> Report:
    if not description.device.is_host:
        return {"refusal": "it is a peer only on a CPU"}
    if shutil.which(command[0]) is None:
        return {"refusal": f"{command[0]} was not found"}
    if absence := _bench.why_absent("gguf"):
        return {"refusal": absence}
    output.note("timing llama.cpp")
    from narrowgauge._bench.llama_cpp import measure_llama_cpp

    return _peer(lambda: measure_llama_cpp(description, command, workload, threads))


def _transformers(
    description: _core.ModelDescription, folder: Path | None, workload: bench.Workload, threads: int
) -> Report:
    if absence := _bench.why_absent("torch", "transformers"):
        return {"refusal": absence}
    output.note("timing transformers")
    from narrowgauge._bench.transformers_model import measure_transformers

    return _peer(lambda: measure_transformers(description, folder, workload, threads))


def _peer(measure: Callable[[], bench.Speed]) -> Report:
    try:
        return dataclasses.asdict(measure())
    except Exception as error:  # whatever stops the peer, our own figures stand
        return {"refusal": first_line(error)}


def lines(report: Report) -> Iterator[str]:
    weights = " with random weights" if report["random_weights"] else ""
    yield f"{report['model']}{weights}, on {output.device_label(report)}"
    yield "Scheme {scheme}, head {head_scheme}, {dtype} activations, {kv_cache} cache.".format(
        **report
    )
    lengths = "{prompt_tokens} tokens in, {generated_tokens} out".format(**report)
    yield f"{lengths}, at batch {report['batch']}; median of {report['repeats']}."
    yield ""

    def row(name: str, prompt: float | None, generation: float) -> tuple[str, ...]:
        prompt_cell = "" if prompt is None else f"{prompt:.1f}"
        return name, prompt_cell, f"{generation:.1f}", f"{1000 * report['batch'] / generation:.2f}"

    rows = [
        ("", "prompt, tokens/s", "generation, tokens/s", "ms a step"),
        row("floor", None, report["floor_tokens_per_second"]),
    ]
    for name, speed in {"narrowgauge": report, **report["peers"]}.items():
        if "refusal" not in speed:
            rows.append(
                row(name, speed["prompt_tokens_per_second"], speed["generated_tokens_per_second"])
            )
    yield from output.table(rows, text_columns=1)
    yield ""
    yield (
        f"Generation reaches {report['share_of_floor']:.0%} of the floor's speed, which is "
        f"{output.size(report['weight_bytes_per_token'])} a step "
        f"at {output.size(report['read_bytes_per_second'])}/s."
    )
    for name, peer in report["peers"].items():
        if "refusal" in peer:
            yield f"{name} was not timed: {peer['refusal']}"


def charts(report: Report) -> Iterator[Chart]:
    def panel(tokens: int, rate: str, floor_rate: float | None = None) -> dict[str, Bar]:
        def seconds(per_second: float | None) -> float | None:
            return report["batch"] * tokens / per_second if per_second else None

        peers = report["peers"].items()
        return {
            "narrowgauge": Bar(seconds(report[rate]), seconds(floor_rate)),
            **{name: Bar(seconds(peer.get(rate)), is_peer=True) for name, peer in peers},
        }

    prompt = panel(report["prompt_tokens"], "prompt_tokens_per_second")
    step = panel(1, "generated_tokens_per_second", report["floor_tokens_per_second"])
    yield Chart(
        "{model}, {scheme}, {math} math, batch {batch}".format(**report),
        {f"a prompt of {report['prompt_tokens']}": prompt, "a step of generation": step},
        unit="ms",
    )
