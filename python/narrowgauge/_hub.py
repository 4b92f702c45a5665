"""From what a user calls a model to a folder on this machine."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from narrowgauge import _core
from narrowgauge._errors import CheckpointError, InvalidArgument, first_line
from narrowgauge._files import read_json_object

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_DESCRIPTION_FILES = ("config.json", "generation_config.json", _INDEX)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def find_model(model: str | os.PathLike[str], revision: str | None) -> Path:
    """A folder is used as it is. Any other string is looked up on the Hugging Face Hub."""
    path = Path(os.path.expanduser(model))
    if model == "":
        raise InvalidArgument("a model must be a folder or a name on the hub, but is empty")
    if os.path.isdir(path):
        if revision is not None:
            raise InvalidArgument(
                f"a revision applies to a name on the hub, but {path} is a folder"
            )
        return path
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file; name the folder that holds config.json")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise CheckpointError(f"{path}: there is no such folder")
    return _download(model, revision)


def _download(name: str, revision: str | None) -> Path:
    folder = _fetch(name, revision, _DESCRIPTION_FILES)
    _core.check_config(folder)
    shards = read_json_object(folder / _INDEX).get("weight_map")
    weights = {*map(str, shards.values())} if isinstance(shards, dict) else {"model.safetensors"}
    return _fetch(name, revision, [*_DESCRIPTION_FILES, *_TOKENIZER_FILES, *sorted(weights)])


def _fetch(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """Those of the files that exist; from the cache, if the hub cannot be reached."""
    # Imported here because it takes longer than loading a small model.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Stays hidden when the files are in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.update(delay=1, leave=False)
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(files), tqdm_class=LateBar
        )
        return Path(folder)
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r} on the hub"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model that you can see on the hub"
    except errors.LocalEntryNotFoundError as error:
        cause = first_line(error.__cause__) if error.__cause__ else "offline mode is on"
        problem = f"is neither a folder nor in the cache, and the hub did not supply it ({cause})"
    except Exception as error:  # the HTTP client's errors have no base of ours to catch
        problem = f"could not be downloaded ({first_line(error)})"
    raise CheckpointError(f"{name} {problem}")
