"""A model's tensors as `narrowgauge quantize` lays them out."""

from __future__ import annotations

import json
import warnings
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

import narrowgauge.torch
from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._weight import QuantizedWeight, unwrap
from narrowgauge.transformers._expert_names import missing_converters, stacks_modules
from narrowgauge.transformers._layers import Layer, Tensors
from narrowgauge.transformers._tracing import Tracers, has_whole_rows, is_tracer, rows_of

_Weights = dict[str, _core.QuantizedWeight]
_WeightTracers = Tracers[_core.QuantizedWeight]


def stored_state(model: transformers.PreTrainedModel) -> tuple[Tensors, dict[str, Any] | None]:
    """The checkpoint's tensors and its `quantization_config`. Throws if no layout holds them."""
    tensors, quantized, encoder = _plan(model)
    for warning in encoder.warnings:
        warnings.warn(warning, stacklevel=4)
    # One at a time, so that the codes are not held in two forms.
    while quantized:
        module, weight = quantized.popitem()
        tensors |= {module + end: _to_torch(part) for end, part in encoder.encode(weight).items()}
    return tensors, json.loads(encoder.settings)


def _plan(model: transformers.PreTrainedModel) -> tuple[Tensors, _Weights, _core.ModuleEncoder]:
    """Under the names of the family's checkpoints: what is plain, and what is quantized."""
    tracers: _WeightTracers = Tracers()
    state = _float_state(model, tracers)
    own_floats, own_quantized = _sorted_out(state, tracers)
    stored = _with_stored_names(model, remove_tied_weights_from_state_dict(state, model))
    floats, quantized = _sorted_out(stored, tracers)
    # Other engines look for the checkpoint's names in the config, and transformers for its own.
    matrices = {
        name.removesuffix(".weight")
        for name, tensor in (own_floats | floats).items()
        if name.endswith(".weight") and tensor.ndim == 2
    }
    named = list((own_quantized | quantized).items())
    dtype = _values.type_name(model.dtype)
    encoder = _core.ModuleEncoder(model.config.model_type, dtype, named, sorted(matrices))
    return floats, quantized, encoder


def _float_state(model: transformers.PreTrainedModel, tracers: _WeightTracers) -> Tensors:
    """The state dict of the model with its own modules, and tracers for what is quantized."""

    def to_matrices(weights: list[QuantizedWeight]) -> list[torch.Tensor]:
        natives = [unwrap(weight) for weight in weights]
        if any(native.scheme.weights for native in natives):
            return [tracers.add(native, native.out_features) for native in natives]
        return [_to_torch(native.tensors.codes) for native in natives]

    state: Tensors = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Layer):
            tensors = module.original_tensors(to_matrices)
        elif isinstance(module, narrowgauge.torch.Linear | narrowgauge.torch.Moe):
            raise InvalidArgument(
                f"{path} was replaced after loading, so its place in a checkpoint is unknown; "
                "give from_pretrained a scheme or a head_scheme instead"
            )
        else:
            tensors = {}
            module._save_to_state_dict(tensors, "", keep_vars=False)
        state |= {f"{path}.{name}".lstrip("."): tensor for name, tensor in tensors.items()}
    return state


def _with_stored_names(model: transformers.PreTrainedModel, state: Tensors) -> Tensors:
    """As transformers saves a new model, but quantized experts are always a module each."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    conversions = [each for each in conversions if not isinstance(each, PrefixChange)]
    weights = (tensor for name, tensor in state.items() if name.endswith((".weight", "_proj")))
    traced_axes = {tensor.ndim for tensor in weights if is_tracer(tensor)}
    if traced_axes == {2}:
        # In a quantized checkpoint, transformers finds float experts only as stacks.
        conversions = [each for each in conversions if not stacks_modules(each)]
    elif 3 in traced_axes:
        added = missing_converters(model, conversions)
        conversions += added
        # The encoder says this of gpt-oss.
        if added and model.config.model_type != "gpt_oss":
            warnings.warn(
                "transformers will not load this checkpoint correctly, as it does not join this "
                "family's experts into its stacks",
                stacklevel=6,
            )
    model._weight_conversions = conversions
    try:
        stored: Tensors = revert_weight_conversion(model, state)
    finally:
        # `save_pretrained` goes on to revert whatever is listed there.
        model._weight_conversions = []
    return stored


def _sorted_out(state: Tensors, tracers: _WeightTracers) -> tuple[Tensors, _Weights]:
    """Plain tensors by their names, and quantized matrices by their modules'."""
    plain, quantized = {}, {}
    for name, tensor in state.items():
        if not (name.endswith(".weight") and is_tracer(tensor)):
            plain[name] = tensor.contiguous()
            continue
        weight = rows_of(*tracers.trace(tensor if has_whole_rows(tensor) else tensor.mT))
        if weight.scheme.weights:
            quantized[name.removesuffix(".weight")] = weight
        else:
            plain[name] = _to_torch(weight.tensors.codes)
    return plain, quantized


def _to_torch(tensor: _core.Tensor) -> torch.Tensor:
    data = torch.from_dlpack(tensor.as_bytes().export())
    return data.view(getattr(torch, tensor.dtype)).reshape(tensor.shape)
