"""`quantize_`, which puts packed layers in place of a model's own."""

import dataclasses
import fnmatch
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from narrowgauge import _core, _values
from narrowgauge._errors import InvalidArgument
from narrowgauge._scheme import Scheme, native_scheme
from narrowgauge._weight import quantize
from narrowgauge.torch._linear import Linear

Skip: TypeAlias = str | Iterable[str] | Callable[[str, torch.nn.Module], bool]


@dataclasses.dataclass(frozen=True)
class Swaps:
    """What became of each linear layer. One that is shared appears under all of its names."""

    swapped: list[str]
    kept: dict[str, str]
    """The layers that are still in floats, and why."""


@dataclasses.dataclass(frozen=True)
class _Place:
    name: str
    parent: torch.nn.Module
    attribute: str


def quantize_(
    model: torch.nn.Module,
    scheme: str | Scheme,
    *,
    skip: Skip = (),
    group_size: int | None = None,
    weight_only: bool = False,
    math: str = "exact",
    device: Any = None,
) -> Swaps:
    """Replaces the linear layers within `model` by `Linear`s, rounding to the nearest codes.

    A layer that does more than multiply and add is kept. After an error the model is as it was.

    Args:
        skip: Shell patterns of the names to keep, such as "lm_head" or "*.mlp.*"; one that matches
            a module keeps all within it. Or a function of a layer's name and the layer.
        group_size, weight_only: As for `narrowgauge.quantize`.
        device: Where the new layers go; by default, where the old ones are.
    """
    _values.instance("model", model, torch.nn.Module)
    _values.choice("math", math, _core.Math)
    full_scheme = Scheme._of(native_scheme(scheme, group_size, weight_only))
    if _base_of(model):
        raise InvalidArgument(
            "a layer cannot replace itself; put it in a torch.nn.Sequential, or build a "
            "narrowgauge.torch.Linear of narrowgauge.quantize(layer.weight, scheme)"
        )
    is_skipped = skip if callable(skip) else _matcher(model, skip)

    kept: dict[str, str] = {}
    replacements: list[tuple[_Place, Linear]] = []
    for layer, places in _layers_in(model):
        skipped = any(is_skipped(place.name, layer) for place in places)
        if reason := "it is skipped" if skipped else _obstacle(layer, places):
            kept.update({place.name: reason for place in places})
            continue
        try:
            replacement = _quantized(layer, full_scheme, math, device)
        except InvalidArgument as error:
            raise InvalidArgument(f"{places[0].name}: {error}") from None
        replacements.extend((place, replacement) for place in places)

    for place, replacement in replacements:
        place.parent._modules[place.attribute] = replacement
    return Swaps([place.name for place, _ in replacements], kept)


def _base_of(module: torch.nn.Module) -> type[torch.nn.Module] | None:
    """The kind of linear layer that it is, if any. That of GPT-2 holds its weight transposed."""
    # Whoever holds one of these has imported it.
    transposed = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", torch.nn.Linear)
    return next((base for base in (torch.nn.Linear, transposed) if isinstance(module, base)), None)


def _layers_in(model: torch.nn.Module) -> list[tuple[torch.nn.Module, list[_Place]]]:
    layers: dict[int, tuple[torch.nn.Module, list[_Place]]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if _base_of(module):
            parent, _, attribute = name.rpartition(".")
            _, places = layers.setdefault(id(module), (module, []))
            places.append(_Place(name, model.get_submodule(parent), attribute))
    return list(layers.values())


def _matcher(
    model: torch.nn.Module, skip: str | Iterable[str]
) -> Callable[[str, torch.nn.Module], bool]:
    given = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip
    patterns = [_values.text("a pattern in skip", pattern) for pattern in given]
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise InvalidArgument(f"skip has {pattern!r}, which matches no module's whole name")
    patterns += [f"{pattern}.*" for pattern in patterns]
    return lambda name, _layer: any(fnmatch.fnmatchcase(name, each) for each in patterns)


def _obstacle(layer: torch.nn.Module, places: list[_Place]) -> str | None:
    base = _base_of(layer)
    if base is None or getattr(layer.forward, "__func__", None) is not base.forward:
        return "it has a forward of its own"
    if layer._forward_hooks or layer._forward_pre_hooks:
        return "it has hooks"
    if layer._modules or layer._buffers or layer._parameters.keys() - {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    if type(layer.weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"its weight is a {type(layer.weight).__name__}"
    if layer.weight.numel() == 0:
        return "its weight is empty"
    for place in places:
        if isinstance(place.parent, torch.nn.MultiheadAttention) and place.attribute == "out_proj":
            return "MultiheadAttention reads its weight itself"
    return None


def _quantized(layer: torch.nn.Module, scheme: Scheme, math: str, device: Any) -> Linear:
    weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
    if weight.is_meta:
        raise InvalidArgument("its weight is on the meta device, and has no values to round")
    replacement = Linear(
        quantize(weight, scheme),
        layer.bias,
        device=weight.device if device is None else device,
        math=math,
        dtype=weight.dtype,
    )
    replacement.train(layer.training)
    return replacement
