"""Reads the small text files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from narrowgauge._errors import CheckpointError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path}: must be saved as UTF-8 ({error})") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """An absent file reads as an empty object."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: must hold a JSON object")
    return value
