"""Brings a model from the Hugging Face Hub into its cache: only the files that we read."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from narrowgauge import _core
from narrowgauge._errors import CheckpointError, Error, first_line
from narrowgauge._files import read_json_object

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    _INDEX,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class _NoProgress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})


def download(name: str, revision: str | None) -> Path:
    """If the hub cannot be reached, what the cache holds will do."""
    try:
        return _download(name, revision)
    except Error:
        raise
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r} on the hub"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder nor a model that you can see on the hub"
    except errors.LocalEntryNotFoundError as error:
        cause = first_line(error.__cause__ or error)
        problem = f"is neither a folder nor in the cache, and the hub did not supply it ({cause})"
    except Exception as error:  # the errors of its HTTP client and of the disk have no common base
        problem = f"could not be downloaded ({first_line(error)})"
    raise CheckpointError(f"{name} {problem}")


def _download(name: str, revision: str | None) -> Path:
    folder = Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=_NoProgress
        )
    )
    _core.check_config(folder)
    shards = read_json_object(folder / _INDEX).get("weight_map")
    files = {*map(str, shards.values())} if isinstance(shards, dict) else {"model.safetensors"}
    for file in sorted(files):
        try:
            # The folder is named after its commit.
            huggingface_hub.hf_hub_download(name, file, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            raise CheckpointError(
                f"{name} has no {file} on the hub; weights are read only from safetensors"
            ) from None
    return folder
