"""The flags and the progress report of every command that loads a model."""

import argparse
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from narrowgauge import _core, _options, _values
from narrowgauge._cli import output

# The products that `--scheme` does not reach.
_OUTSIDE_SCHEME = ("head", "router", "into_latent", "out_of_latent")
MODEL_HELP = "a folder, or a name on the Hugging Face Hub"


def positive_integer(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be a positive integer below 2^31, but is {text!r}")
    return int(text)


def positive_integers(text: str) -> list[int]:
    return [positive_integer(part) for part in text.split(",")]


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N or reference")
    flag(
        "--dtype",
        choices=_values.DTYPES,
        help="of activations (default: float32 on a CPU, the model's type on a GPU)",
    )
    flag("--threads", type=positive_integer, metavar="N", help="CPU threads (default: all)")


def add_compute_flags(parser: argparse.ArgumentParser) -> None:
    """Those that apply to a single layer too."""
    add_device_flags(parser)
    add_scheme_flags(parser)
    flag = parser.add_argument
    flag("--math", choices=("exact", "fast"), default="exact", help="fast permits shortcuts")


def add_scheme_flags(parser: argparse._ActionsContainer) -> None:
    """Those that modify `--scheme`."""
    flag = parser.add_argument
    flag(
        "--group-size",
        type=int,
        metavar="G",
        help="inputs that share a scale: a multiple of 32, or 0 for a whole row",
    )
    flag("--weight-only", action="store_true", help="leave activations unquantized")


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--adapter", metavar="DIR", help="a LoRA or DoRA adapter, as peft saves it")
    flag("--scheme", help=f"quantize while loading: {', '.join(_core.Scheme.names())}")
    flag("--head-scheme", metavar="SCHEME", help="the same for the output head")
    add_compute_flags(parser)
    add_cache_flag(parser)
    flag("--max-context", type=positive_integer, metavar="N", help="lower the model's own limit")
    add_revision_flag(parser)


def add_cache_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-cache",
        choices=_options.KV_CACHES,
        default="float",
        help="the type of cached keys and values (default: float, that of the activations)",
    )


def add_revision_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def load_options(arguments: argparse.Namespace) -> _core.LoadOptions:
    names = (field.name for field in dataclasses.fields(_options.LoadOptions))
    return _options.LoadOptions(**{name: getattr(arguments, name) for name in names}).native()


@contextlib.contextmanager
def progress_bar(title: str, unit: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the work done and the total."""
    with tqdm(desc=title, unit=unit, unit_scale=unit == "B", leave=False, disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance


def load_with_progress(
    load: Callable[[_core.LoadOptions], _core.Model], options: _core.LoadOptions
) -> _core.Model:
    start = time.perf_counter()
    with progress_bar("loading", unit="part") as advance:
        options.progress = advance
        model = load(options)
    seconds = time.perf_counter() - start

    description = model.description
    for warning in description.warnings:
        output.note(f"warning: {warning}")
    hardware = _core.Context(description.device, options.threads).hardware
    reason = f"; {description.device_reason}" if description.device_reason else ""
    device = output.device_label(output.device_fields(description.device, hardware))
    output.note(f"device: {device}{reason}")
    output.note(f"cache: {output.cache_label(output.cache_fields(description))}")
    schemes = dict.fromkeys(
        each.scheme.name for each in description.projections if each.name not in _OUTSIDE_SCHEME
    )
    output.note(
        f"model: {description.architecture}, scheme {' and '.join(schemes)}, "
        f"{output.size(description.weight_bytes)} of weights, loaded in {seconds:.1f} s"
    )
    return model
