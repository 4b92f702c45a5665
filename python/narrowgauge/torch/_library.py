"""What all of `torch.ops.narrowgauge` have in common."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from narrowgauge import _core
from narrowgauge._errors import Error, InvalidArgument

TYPE_NAMES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

PLAIN_CALLS = _core.PlainCalls(
    torch.Tensor,
    torch.is_grad_enabled,
    [
        torch._C._is_torch_function_mode_enabled,
        torch._C._len_torch_dispatch_stack,
        torch._C._is_any_autocast_enabled,
        torch._C._is_tracing,
        torch._C._are_functorch_transforms_active,
    ],
)

_LIBRARY = torch.library.Library("narrowgauge", "DEF")
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], *, autocasts: int = 0
) -> None:
    """Under autocast, the first `autocasts` arguments are cast to its type."""
    name = _define(schema, run, fake)
    torch.library.register_autograd(
        f"narrowgauge::{name}", _backward, setup_context=_note_inputs, lib=_LIBRARY
    )
    if autocasts:
        for device_type, key in _AUTOCAST_KEYS.items():
            _LIBRARY.impl(name, functools.partial(_autocast, name, autocasts, device_type), key)


def is_plain_call(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether the dispatcher would only pass a call on, at several times the cost of this check."""
    if is_dynamo_compiling() or not PLAIN_CALLS.is_plain(x):
        return False
    return all(other is None or PLAIN_CALLS.takes(other) for other in others)


def check_float(name: str, x: torch.Tensor) -> None:
    if x.dtype not in TYPE_NAMES:
        raise InvalidArgument(f"{name} must be float32, float16 or bfloat16, but is {x.dtype}")


def check_device(name: str, x: torch.Tensor, owner: str, device: torch.device) -> None:
    if x.device != device:
        raise InvalidArgument(f"{name} is on {x.device}, but {owner} is on {device}")


def check_rows(name: str, x: torch.Tensor, columns: int, device: torch.device) -> None:
    """That a layer of so many inputs can take `x`."""
    check_float(name, x)
    check_device(name, x, "the layer", device)
    if x.dim() == 0 or x.shape[-1] != columns:
        raise InvalidArgument(
            f"{name} must have the shape [..., {columns}], but has {list(x.shape)}"
        )


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> str:
    # `custom_op` would cost several times as much for each call.
    name: str = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        _LIBRARY.impl(name, run, key)
    checked_fake = functools.partial(_fake_on_one_device, name, fake)
    torch.library.register_fake(f"narrowgauge::{name}", checked_fake, lib=_LIBRARY)
    return name


def _fake_on_one_device(
    name: str, fake: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """One tensor on the meta device brings a call here, which would return memory left unset."""
    listed = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
    first, *others = (x for x in listed if isinstance(x, torch.Tensor))
    for other in others:
        check_device(f"{name}: an argument", other, "the first", first.device)
    return fake(*arguments, **keywords)


def _autocast(name: str, count: int, device_type: str, *arguments: Any, **keywords: Any) -> Any:
    dtype = torch.get_autocast_dtype(device_type)
    cast = [x.to(dtype) if x.dtype in TYPE_NAMES else x for x in arguments[:count]]
    key = getattr(torch._C.DispatchKey, _AUTOCAST_KEYS[device_type])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return getattr(torch.ops.narrowgauge, name).default(*cast, *arguments[count:], **keywords)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any, **_keywords: Any) -> None:
    def describe(x: Any) -> Any:
        if isinstance(x, list):
            return [describe(each) for each in x]
        return (x.shape, x.dtype) if isinstance(x, torch.Tensor) and x.requires_grad else None

    ctx.inputs = [describe(x) for x in inputs]


def _backward(ctx: Any, gradients: Any, *_others: Any) -> tuple[Any, ...]:
    gradient = gradients[0] if isinstance(gradients, list) else gradients

    def refuse(described: Any) -> Any:
        if isinstance(described, list):
            return [refuse(each) for each in described]
        return described and torch.ops.narrowgauge._no_gradient(gradient, *described)

    return tuple(refuse(described) for described in ctx.inputs)


def _refuse_gradient(*_arguments: Any) -> torch.Tensor:
    raise Error(
        "narrowgauge's layers and operations are for inference, and have no backward pass; detach "
        "their input, or leave the layers that gradients must cross unquantized"
    )


# An operation, because `torch.compile` traces backward passes even if they are never run.
_define(
    "_no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
