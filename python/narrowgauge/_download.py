"""Brings a model from the Hugging Face Hub into its cache: only the files that we read."""

from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from narrowgauge import _core
from narrowgauge._errors import CheckpointError, Error, first_line
from narrowgauge._files import is_listed, read_json_object
from narrowgauge._locate import Purpose

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    _INDEX,
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


class _NoProgress(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "disable": True})


def download(name: str, revision: str | None, purpose: Purpose, **hub: Any) -> Path:
    """If the hub cannot be reached, what the cache holds will do."""
    try:
        return _download(name, revision, purpose, hub)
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


def _download(name: str, revision: str | None, purpose: Purpose, hub: dict[str, Any]) -> Path:
    folder = _download_small_files(name, revision, hub)
    if purpose == "convert":
        _core.check_quantization(folder)
    elif obstacle := _core.describe_configs(folder).architecture_obstacle:
        if purpose == "inspect":
            return folder
        raise CheckpointError(obstacle)
    _download_weights(name, folder, hub)
    return folder


def _download_small_files(name: str, revision: str | None, hub: dict[str, Any]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=_NoProgress, **hub
            )
        )
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        response = getattr(error.__cause__ or error, "response", None)
        if response is None or response.status_code != HTTPStatus.NOT_FOUND:
            raise
    # A mirror may name a newer commit than it holds. A file arrives in the one that it does hold.
    config = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision, **hub))
    commit = config.parent.name
    for file in huggingface_hub.list_repo_files(name, revision=commit, token=hub.get("token")):
        if file in _SMALL_FILES:
            huggingface_hub.hf_hub_download(name, file, revision=commit, **hub)
    return config.parent


def _download_weights(name: str, folder: Path, hub: dict[str, Any]) -> None:
    commit = folder.name
    for file in _expected_weights(folder):
        try:
            huggingface_hub.hf_hub_download(name, file, revision=commit, **hub)
        except errors.RemoteEntryNotFoundError:
            # AutoGPTQ names the file itself, and some uploads keep their source's index.
            files = huggingface_hub.list_repo_files(name, revision=commit, token=hub.get("token"))
            others = [other for other in files if other.endswith(".safetensors")]
            if len(others) != 1 or "-of-" in others[0]:
                raise CheckpointError(
                    f"{name} has no {file} on the hub; weights are read only from safetensors"
                ) from None
            huggingface_hub.hf_hub_download(name, others[0], revision=commit, **hub)
            return


def _expected_weights(folder: Path) -> list[str]:
    if is_listed(folder / _SINGLE_FILE):
        return []
    if not is_listed(folder / _INDEX):
        return [] if any(folder.glob("*.safetensors")) else [_SINGLE_FILE]
    shards = read_json_object(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise CheckpointError(f'{folder / _INDEX}: "weight_map" must be an object')
    for tensor, file in shards.items():
        if not _is_safetensors_inside(file):
            raise CheckpointError(
                f'{folder / _INDEX}: "weight_map.{tensor}" must name a safetensors file inside '
                f"the model's folder, but is {file!r:.80}"
            )
    return sorted(set(shards.values()))


def _is_safetensors_inside(file: object) -> bool:
    if not isinstance(file, str):
        return False
    path = PurePosixPath(file)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts
