"""From what a user calls a model to a folder on this machine."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from narrowgauge._errors import CheckpointError, InvalidArgument

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_URL = re.compile(
    r"(https?://)?(www\.)?(huggingface|hf)\.co/"
    r"(?P<name>[\w.-]+(/(?!(tree|blob|resolve)/)[\w.-]+)?)([/?#].*)?"
)

Purpose = Literal["run", "inspect", "convert"]


def find_model(
    model: str | os.PathLike[str], revision: str | None, *, purpose: Purpose = "run", **hub: Any
) -> Path:
    """A folder is used as it is. Any other string is looked up on the Hugging Face Hub.

    Its weights are fetched only if its configs show that they would serve the purpose. `hub` has
    options of the hub's client, such as `token`.
    """
    if not isinstance(model, str | os.PathLike):
        raise InvalidArgument(
            f"a model must be a folder or a name on the hub, but is {model!r:.80}"
        )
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
    if url := _HUB_URL.fullmatch(str(model)):
        raise CheckpointError(f"{model} is a URL; give the model's name instead: {url['name']}")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise CheckpointError(f"{os.path.expanduser(model)}: there is no such folder")

    # The hub's client takes longer to import than a small model takes to load.
    from narrowgauge._download import download

    return download(model, revision, purpose, **hub)


def find_adapter(adapter: str | os.PathLike[str]) -> Path:
    """An adapter is never looked up on the hub."""
    if not isinstance(adapter, str | os.PathLike) or adapter == "":
        raise InvalidArgument(f"an adapter must be a folder, but is {adapter!r:.80}")
    path = Path(os.path.expanduser(adapter))
    if not os.path.exists(path):
        raise CheckpointError(
            f"{path}: there is no such folder; an adapter on the hub must be downloaded first"
        )
    return path
