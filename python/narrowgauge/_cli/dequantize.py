"""Write a quantized checkpoint of any architecture as a plain one."""

import argparse
from pathlib import Path

from narrowgauge import _core, _locate, _values
from narrowgauge._cli import loading, output


def configure(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("model", help=loading.MODEL_HELP)
    flag("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    flag(
        "--dtype",
        choices=_values.DTYPES,
        default="float32",
        help="of the tensors (default: float32, which alone keeps every value)",
    )
    flag("--force", action="store_true", help="replace DIR, once the new one is complete")
    loading.add_revision_flag(parser)
    parser.set_defaults(command=_run)


def _run(arguments: argparse.Namespace) -> None:
    source = _locate.find_model(arguments.model, arguments.revision, purpose="convert")
    destination = arguments.output.expanduser()
    options = _core.PlainOptions()
    options.dtype = _values.dtype_name(arguments.dtype)
    options.force = arguments.force
    with loading.progress_bar("writing", unit="B") as advance:
        options.progress = advance
        warnings = _core.write_plain_checkpoint(source, destination, options)
    for warning in warnings:
        output.note(f"warning: {warning}")
    size = sum(path.stat().st_size for path in destination.iterdir())
    output.note(f"wrote {output.size(size)} to {destination}")
