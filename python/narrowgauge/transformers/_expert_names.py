"""Stacking experts that are stored as a module each, in families where transformers does not.

Quantized experts are always saved that way, gpt-oss's too.
"""

from __future__ import annotations

import transformers
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightTransform,
)

from narrowgauge.transformers._experts import ExpertsForm


def stacks_modules(conversion: WeightTransform) -> bool:
    return any(isinstance(step, MergeModulelist) for step in getattr(conversion, "operations", ()))


def missing_converters(
    model: transformers.PreTrainedModel, conversions: list[WeightTransform]
) -> list[WeightConverter]:
    """Empty if the model has no stacks, or if its own `conversions` make them."""
    forms = [form for module in model.modules() if (form := ExpertsForm.of(module))]
    if not forms or any(map(stacks_modules, conversions)):
        return []
    form = forms[0]
    converters = []
    for stack, products in form.stacks.items():
        converters.append(_converter(form, stack, products, "weight"))
        if form.has_bias:
            converters.append(_converter(form, f"{stack}_bias", products, "bias"))
    return converters


def _converter(form: ExpertsForm, stack: str, products: list[str], tensor: str) -> WeightConverter:
    operations = [MergeModulelist(dim=0)]
    if len(products) > 1:
        operations.append(Concatenate(dim=1))
        if not form.is_concatenated:
            operations.append(Interleave(dim=1, inverse=True))
    if tensor == "weight" and form.is_transposed:
        operations.append(Transpose(1, 2))
    # These are regular expressions, in which a bare dot would also take in `shared_experts`.
    sources = [rf"\.experts.*.{product}_proj.{tensor}" for product in products]
    # It must not match the stack's `_bias`. Some versions would copy a `$` into the name.
    return WeightConverter(sources, rf"\.experts.{stack}(?!_)", operations)
