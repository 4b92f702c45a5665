"""Makes a plain checkpoint of a quantized one."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from narrowgauge import _core
from narrowgauge._errors import InvalidArgument
from narrowgauge._files import read_json_object

_CONFIG = "config.json"
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_OUTDATED_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
)
# Tokenizers, templates, licences, and the code that other loaders need for a custom architecture.
_COPIED_SUFFIXES = (".json", ".jinja", ".model", ".tiktoken", ".txt", ".py")


def dequantize(source: Path, output: Path, options: _core.PlainOptions) -> list[str]:
    """Returns warnings. `output` gets its config.json last, so that it never loads in part."""
    if output.is_symlink() or output.exists():
        _require_empty(output)
    with _staging(output) as staging:
        warnings = _core.write_plain_tensors(source, staging, options)
        for path in filter(_is_companion, source.iterdir()):
            shutil.copyfile(path, staging / path.name)
        config = _plain_config(source, options.dtype)
        (staging / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return warnings


def _require_empty(output: Path, but_for: Path | None = None) -> None:
    if not output.is_dir() or any(path != but_for for path in output.iterdir()):
        raise InvalidArgument(f"{output} already exists, and is not an empty folder; name another")


@contextlib.contextmanager
def _staging(output: Path) -> Iterator[Path]:
    """A folder whose contents become those of `output` on success, and are removed otherwise."""
    output = output.resolve()
    # An existing folder is kept, as it may be a mount point or someone's working directory.
    home = output if output.exists() else output.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{output.name}.partial-", dir=home) as name:
        staging = Path(name).resolve()
        yield staging
        output.mkdir(exist_ok=True)
        _require_empty(output, but_for=staging)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG):
            path.rename(output / path.name)


def _is_companion(path: Path) -> bool:
    if path.name in (_CONFIG, *_OUTDATED_FILES) or path.name.endswith(".index.json"):
        return False
    is_notice = path.name.upper().startswith(("LICENSE", "NOTICE"))
    return path.is_file() and (path.suffix in _COPIED_SUFFIXES or is_notice)


def _plain_config(source: Path, dtype: str) -> dict[str, object]:
    config = read_json_object(source / _CONFIG)
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key in _QUANTIZATION_KEYS:
            section.pop(key, None)
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
    if "torch_dtype" not in config:
        config["dtype"] = dtype
    return config
