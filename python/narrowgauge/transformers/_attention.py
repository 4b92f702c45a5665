"""The library's attention, as one of the implementations that transformers chooses from."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from narrowgauge._errors import InvalidArgument
from narrowgauge.torch._attention import MAX_HEAD_SIZE, attention

NAME = "narrowgauge"

_HEAD_SIZES = (
    "head_dim",
    "head_size",
    "attention_head_size",
    "key_value_proj_dim",
    "qk_head_dim",
    "v_head_dim",
)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From `[batch, heads, tokens, size]` to `[batch, tokens, heads, size]`."""
    if dropout or others.get("output_attentions"):
        raise InvalidArgument(
            "narrowgauge's attention has no dropout and keeps no weights; call model.eval(), or "
            'for output_attentions load the model with attn_implementation="eager"'
        )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask says all, and a single query is the last token. An `if` makes a bool of a symbol.
    hides_later_keys = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        hides_later_keys = True
    if position_bias is not None:
        attention_mask = _with_bias(attention_mask, position_bias)
    output = attention(
        query,
        key,
        value,
        attention_mask,
        is_causal=hides_later_keys,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
    )
    return output.transpose(1, 2), None


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _mask(*arguments: Any, config: Any = None, **options: Any) -> Any:
    # UMT5's decoder does not say that it is causal. Beside a position bias, a mask costs nothing.
    if hasattr(config, "relative_attention_num_buckets"):
        options["allow_is_causal_skip"] = False
    return sdpa_mask(*arguments, config=config, **options)


transformers.AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _mask)


def use_attention(model: transformers.PreTrainedModel) -> list[str]:
    """Switches each part of a model that can take it. Returns warnings about the others."""
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    unfit = {part: obstacle for part in parts if (obstacle := _obstacle(part))}
    for part in parts:
        if not any(part.config is other.config for other in unfit):
            # The public setters would also reach the parts inside this one.
            part.config._attn_implementation_internal = NAME
    return [
        f"{part.config.model_type} keeps the attention of transformers, {obstacle}"
        for part, obstacle in unfit.items()
        if _attention_modules(part)
    ]


def _attention_modules(part: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in part.modules() if "Attention" in type(module).__name__]


def _obstacle(part: transformers.PreTrainedModel) -> str | None:
    if not _takes_attention(part.__class__):
        return "which cannot be replaced in this family"
    if part.config.output_attentions:
        return "as its config asks for output_attentions"
    sizes = (getattr(each, name, 0) for each in _attention_modules(part) for name in _HEAD_SIZES)
    if any(isinstance(size, int) and size > MAX_HEAD_SIZE for size in sizes):
        return f"as it has heads of more than {MAX_HEAD_SIZE} channels"
    return None


@functools.cache
def _takes_attention(model_class: type[transformers.PreTrainedModel]) -> bool:
    """Whether its code hands over all that decides the result, as it does to torch's attention.

    No flag says so, and transformers reads the source for its own part of the answer too.
    """
    if not model_class._can_set_attn_implementation():
        return False
    source = inspect.getsource(inspect.getmodule(model_class) or model_class)
    # Such code builds its mask, as for sparse attention, only for the implementations it names.
    if re.search(r'_attn_implementation (==|!=|in|not in) .*"sdpa"', source):
        return False
    # Sinks and softcaps rule out torch's attention, but not ours.
    passes_extras = model_class._supports_flash_attn and re.search("s_aux=|softcap=", source)
    return bool(model_class._supports_sdpa or passes_extras)
