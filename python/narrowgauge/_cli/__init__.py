"""The `narrowgauge` command."""

import argparse
import io
import os
import signal
import sys
import warnings
from typing import NoReturn

from narrowgauge import _core
from narrowgauge._cli import (
    bench,
    compare,
    dequantize,
    doctor,
    evaluate,
    inspect,
    output,
    quantize,
    run,
    verify,
)
from narrowgauge._errors import Error


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation would stop working when a later flag shares it.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"narrowgauge: error: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="narrowgauge", description="Runs transformer models in low precision."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_core.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run.configure(commands.add_parser("run", help=run.__doc__))
    inspect.configure(commands.add_parser("inspect", help=inspect.__doc__))
    quantize.configure(commands.add_parser("quantize", help=quantize.__doc__))
    dequantize.configure(commands.add_parser("dequantize", help=dequantize.__doc__))
    verify.configure(commands.add_parser("verify", help=verify.__doc__))
    evaluate.configure(commands.add_parser("eval", help=evaluate.__doc__))
    compare.configure(commands.add_parser("compare", help=compare.__doc__))
    doctor.configure(commands.add_parser("doctor", help=doctor.__doc__))
    bench.configure(commands.add_parser("bench", help=bench.__doc__))
    return parser


def main() -> int:
    # Ctrl-C ends the process at once, even inside a kernel. Every cache is written by renaming.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.showwarning = lambda message, *_, **__: output.note(f"warning: {message}")
    arguments = _parser().parse_args()
    try:
        arguments.command(arguments)
        sys.stdout.flush()
    except (Error, MemoryError, OSError) as error:
        return _fail(error)
    return 0


def _fail(error: Exception) -> int:
    if isinstance(error, OSError):
        # It may be stdout that failed, and Python would try to flush it again on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):
        return 128 + signal.SIGPIPE
    message = "out of memory" if isinstance(error, MemoryError) else error
    print(f"narrowgauge: error: {message}", file=sys.stderr)
    return 1
