"""Stops vLLM from reloading weights, which would overwrite the floats before it failed."""

import torch
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from narrowgauge._errors import InvalidArgument


class ReloadRefusal(torch.nn.Module, WeightReloadValidator):  # type: ignore[misc]
    """vLLM finds it among a model's modules, and asks it before writing anything."""

    def validate_weight_reload(self) -> None:
        raise InvalidArgument(
            "a model that runs with --quantization narrowgauge cannot reload its weights; start "
            "vLLM again"
        )
