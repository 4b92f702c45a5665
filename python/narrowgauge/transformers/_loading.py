"""`from_pretrained`: from a caller's arguments to a model."""

from __future__ import annotations

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.auto_factory import _get_model_class

from narrowgauge import _values
from narrowgauge._errors import CheckpointError, InvalidArgument, first_line
from narrowgauge._locate import find_model
from narrowgauge._options import LoadOptions
from narrowgauge._scheme import Scheme
from narrowgauge.transformers._attention import NAME, use_attention
from narrowgauge.transformers._checkpoint import Checkpoint
from narrowgauge.transformers._packing import Packer, Recipe
from narrowgauge.transformers._quantizer import (
    LoadingFailed,
    Request,
    equip_for_saving,
    forget_quantization,
)

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
_REFUSED = {
    "trust_remote_code": "no code from a checkpoint is ever run",
    "quantization_config": "name a scheme instead",
    "ignore_mismatched_sizes": "new weights could not be trained",
    "subfolder": "name that folder itself",
    **dict.fromkeys(
        ("state_dict", "gguf_file", "variant", "adapter_kwargs"),
        "weights are read only from the folder's safetensors",
    ),
    **dict.fromkeys(
        ("distributed_config", "tp_plan", "tp_size", "device_mesh", "max_memory", "offload_folder"),
        "the model runs on one device",
    ),
    **dict.fromkeys(
        ("use_kernels", "kernel_config", "experts_implementation"),
        "the model runs on narrowgauge's layers",
    ),
}


def from_pretrained(
    path: str | os.PathLike[str],
    scheme: str | Scheme | None = None,
    *,
    head_scheme: str | Scheme | None = None,
    group_size: int | None = None,
    weight_only: bool = False,
    math: str = "exact",
    model_class: type | None = None,
    **kwargs: Any,
) -> Any:
    """A model of transformers whose linear layers, experts and attention are the library's.

    Args:
        path: A folder or a name on the hub, with float or quantized safetensors.
        scheme, head_scheme, group_size, weight_only, math: As for `narrowgauge.load`.
        model_class: Such as `transformers.AutoModel`. By default, the config's architecture.
        kwargs: For the class's own `from_pretrained`. `device_map` names one device.
    """
    _refuse_options(kwargs)
    formats = LoadOptions(
        scheme=scheme,
        head_scheme=head_scheme,
        group_size=group_size,
        weight_only=weight_only,
        math=math,
    ).native()
    recipe = Recipe(
        scheme=formats.scheme,
        head_scheme=formats.head_scheme,
        device=_one_device(kwargs.pop("device_map", None)),
        math=math,
    )
    hub_options = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    folder = find_model(path, kwargs.pop("revision", None), purpose="convert", **hub_options)
    checkpoint = Checkpoint(folder, weight_only=formats.weight_only)
    packer = Packer(checkpoint, recipe)
    if kwargs.get("attn_implementation") == NAME:
        # transformers would also give it to the families that compute wrong results with it.
        del kwargs["attn_implementation"]
    keeps_attention = kwargs.get("attn_implementation") is not None
    wants_report = kwargs.pop("output_loading_info", False)

    model, report = _load_unpacked(folder, model_class, checkpoint, packer, kwargs)
    packer.install(set(report["missing_keys"]))
    model.requires_grad_(False).to(recipe.device).eval()
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    equip_for_saving(model)
    about_attention = [] if keeps_attention else use_attention(model)
    for warning in sorted({*checkpoint.warnings, *packer.warnings, *about_attention}):
        warnings.warn(warning, stacklevel=2)
    return (model, report) if wants_report else model


def _refuse_options(options: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if options.pop(name, None):
            raise InvalidArgument(f"from_pretrained does not take {name}: {reason}")
    for name in ("use_safetensors", "weights_only"):
        if options.pop(name, None) is False:
            raise InvalidArgument(f"{name} cannot be False: no pickle is ever read")


def _one_device(device_map: Any) -> torch.device:
    if device_map == "auto":
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    places = list(device_map.values()) if isinstance(device_map, dict) else [device_map]
    try:
        (device,) = {torch.device("cpu" if place is None else place) for place in places}
    except (RuntimeError, TypeError, ValueError):
        raise InvalidArgument(
            f'device_map must name one device, or be "auto", but is {device_map!r:.80}'
        ) from None
    return device


def _load_unpacked(
    folder: Path,
    model_class: type | None,
    checkpoint: Checkpoint,
    packer: Packer,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """On the host, and with the weights in the packer's hands."""
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    attention = options.pop("attn_implementation", None)
    generation_config = options.pop("generation_config", None)
    config, options = _config(folder, options)
    architecture, config = _architecture(model_class, config, folder)
    if attention is None and config.output_attentions:
        attention = "eager"
    if generation_config is None and architecture.can_generate():
        generation_config = _generation_config(folder)
    try:
        model, report = architecture.from_pretrained(
            None,
            config=config,
            state_dict=checkpoint.state_dict,
            quantization_config=Request(packer),
            generation_config=generation_config,
            dtype=dtype,
            output_loading_info=True,
            # Left to the config, either could name a kernel to be fetched from the hub.
            attn_implementation=attention,
            experts_implementation=None,
            **options,
        )
    except LoadingFailed as failure:
        raise failure.__cause__ or failure from None
    return model, report


def _config(folder: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Also returns the options that are none of its settings."""
    given = options.pop("config", None)
    if given is not None:
        config = copy.deepcopy(_values.instance("config", given, transformers.PreTrainedConfig))
    else:
        try:
            config, options = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **options
            )
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{folder / 'config.json'}: transformers has no model of its own for it "
                f"({first_line(error)})"
            ) from error
        options.pop("name_or_path", None)
    forget_quantization(config)
    return config, options


def _architecture(model_class: Any, config: Any, folder: Path) -> tuple[Any, Any]:
    """The class, and the part of the config that it takes."""
    if model_class is None:
        names = config.architectures or []
        model_class = getattr(transformers, str(names[0]), None) if names else None
        if not _is_model(model_class):
            raise CheckpointError(
                f'{folder / "config.json"}: "architectures" names no model of transformers, but is '
                f"{names!r:.80}; give a model_class, such as transformers.AutoModel"
            )
    elif type(config) in getattr(model_class, "_model_mapping", ()):
        model_class = _get_model_class(config, model_class._model_mapping)
    elif not _is_model(model_class):
        raise InvalidArgument(
            f"model_class must be a model of transformers, or an Auto class that has one for "
            f"{config.model_type}, but is {model_class!r:.80}"
        )
    takes_text_alone = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if takes_text_alone else config


def _is_model(candidate: object) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, transformers.PreTrainedModel)


def _generation_config(folder: Path) -> Any:
    if (folder / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    return transformers.GenerationConfig.from_pretrained(
        folder, config_file_name="config.json", _from_model_config=True
    )
