"""The hooks by which transformers lets a quantizer take part in loading and saving."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.core_model_loading import WeightTransform
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowgauge.transformers._expert_names import missing_converters
from narrowgauge.transformers._layers import Tensors
from narrowgauge.transformers._packing import Packer
from narrowgauge.transformers._saving import stored_state

_METHOD = "narrowgauge"


class LoadingFailed(BaseException):
    """Carries its cause past transformers, which would log any `Exception` and go on loading."""


class Request(QuantizationConfigMixin):  # type: ignore[misc]
    """Brings the packer to the quantizer. It is never stored."""

    def __init__(self, packer: Packer | None = None) -> None:
        self.quant_method = _METHOD
        self.packer = packer

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}

    def __deepcopy__(self, _: object) -> Request:
        return Request()


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: transformers.PreTrainedModel
    ) -> tuple[Tensors, dict[str, str]]:
        state, settings = stored_state(model)
        forget_quantization(model.config)
        if settings is not None:
            model.config.quantization_config = settings
        return state, {}

    def _process_model_before_weight_loading(
        self, model: transformers.PreTrainedModel, **_: Any
    ) -> None:
        self.quantization_config.packer.survey(model)

    def update_weight_conversions(self, conversions: list[WeightTransform], *_: Any) -> list[Any]:
        # Only later versions of transformers pass the model.
        model = self.quantization_config.packer.model
        return [*conversions, *missing_converters(model, conversions)]

    def param_needs_quantization(self, model: object, param_name: str, **_: Any) -> bool:
        # The packer checks every shape, which transformers leaves to a quantizer.
        return True

    def get_quantize_ops(self) -> Quantizer:
        return self

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, torch.Tensor]:
        """The last step of each conversion."""
        packer = self.quantization_config.packer
        try:
            return {
                name: packer.receive(name, value[0] if isinstance(value, list) else value)
                for name, value in tensors.items()
            }
        except Exception as error:
            raise LoadingFailed from error


def forget_quantization(config: transformers.PreTrainedConfig) -> None:
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in ("quantization_config", "compression_config"):
            if part is not None:
                vars(part).pop(key, None)


def equip_for_saving(model: transformers.PreTrainedModel) -> None:
    """Each model inside it has a `save_pretrained` too. None keeps hold of the checkpoint."""
    forget_quantization(model.config)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.hf_quantizer = Quantizer(Request())
