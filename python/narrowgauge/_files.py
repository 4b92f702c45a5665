"""Reads the small text files of a checkpoint, under the rules that its weights are read by."""

import json
import os
import stat
from pathlib import Path
from typing import Any

from narrowgauge._errors import CheckpointError

_MAX_BYTES = 100_000_000
_LFS_SIGNATURE = "version https://git-lfs"


def is_listed(path: Path) -> bool:
    """True of a broken link too, so that it is reported rather than passed over."""
    return os.path.lexists(path)


def read_text(path: Path) -> str:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path}: is not a regular file")
        if status.st_size > _MAX_BYTES:
            raise CheckpointError(
                f"{path}: {status.st_size} bytes exceed the limit of {_MAX_BYTES}"
            )
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path}: must be saved as UTF-8 ({error})") from None
    if text.startswith(_LFS_SIGNATURE):
        raise CheckpointError(
            f"{path}: is a Git LFS pointer, not the file itself; run `git lfs pull` there"
        )
    return text


def read_json_object(path: Path) -> dict[str, Any]:
    """An absent file reads as an empty object."""
    if not is_listed(path):
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: must hold a JSON object")
    return value
