"""The library's mixture in place of the stacked experts of transformers. Routers stay its own."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

import narrowgauge.torch
from narrowgauge import _moe_options
from narrowgauge.transformers._layers import Layer, Placement, Tensors, ToMatrices, ToWeight

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    torch.nn.ReLU: "relu",
}


@dataclasses.dataclass(frozen=True)
class ExpertsForm:
    """How a module of experts holds its parameters, in the words of transformers."""

    has_gate: bool
    has_bias: bool
    is_transposed: bool
    """Whether a stack is `[E, K, N]`."""
    is_concatenated: bool
    """Whether the gate's rows come before those of up. If not, they take turns."""

    @classmethod
    def of(cls, module: torch.nn.Module) -> ExpertsForm | None:
        if isinstance(module, Experts):
            return module.form
        if not hasattr(module, "_apply_gate") or not hasattr(module, "is_concatenated"):
            return None
        return cls(**{field.name: getattr(module, field.name) for field in dataclasses.fields(cls)})

    @property
    def stacks(self) -> dict[str, list[str]]:
        """The products in each stack."""
        first = {"gate_up_proj": ["gate", "up"]} if self.has_gate else {"up_proj": ["up"]}
        return {**first, "down_proj": ["down"]}

    def split(self, stack: torch.Tensor, parts: int) -> list[torch.Tensor]:
        """Along the second axis, which counts outputs."""
        if self.is_concatenated:
            return list(stack.chunk(parts, dim=1))
        return [stack[:, part::parts] for part in range(parts)]

    def join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(parts, dim=1 if self.is_concatenated else 2).flatten(1, 2)

    def turn(self, stack: torch.Tensor) -> torch.Tensor:
        """From the module's order of axes to `[E, N, K]`, or back."""
        return stack.mT if self.is_transposed else stack


class Experts(narrowgauge.torch.Moe, Layer):
    form: ExpertsForm

    @classmethod
    def replaces(cls, module: torch.nn.Module) -> bool:
        form = ExpertsForm.of(module)
        if form is None or _activation_of(module) is None:
            return False
        biases = [f"{stack}_bias" for stack in form.stacks] if form.has_bias else []
        return set(module.state_dict()) == {*form.stacks, *biases}

    @classmethod
    def of(
        cls, module: torch.nn.Module, tensors: Tensors, to_weight: ToWeight, placement: Placement
    ) -> Experts:
        form, options = ExpertsForm.of(module), _activation_of(module)
        assert form is not None
        assert options is not None
        for stack, products in form.stacks.items():
            parts = form.split(form.turn(tensors[stack]), len(products))
            for product, matrices in zip(products, parts, strict=True):
                options[product] = [to_weight(matrix) for matrix in matrices]
            if form.has_bias:
                biases = form.split(tensors[f"{stack}_bias"], len(products))
                options |= zip((f"{product}_bias" for product in products), biases, strict=True)
        experts = _moe_options.Experts(**options)
        layer = cls(experts, device=placement["device"], math=placement["math"])
        layer.form = form
        layer.to(placement["dtype"])
        return layer

    def original_tensors(self, to_matrices: ToMatrices) -> Tensors:
        experts, form = self.experts(), self.form
        tensors = {}
        for stack, products in form.stacks.items():
            matrices = to_matrices([each for name in products for each in getattr(experts, name)])
            parts = torch.stack(matrices).chunk(len(products))
            tensors[stack] = form.turn(form.join(list(parts)))
            if form.has_bias:
                biases = [torch.as_tensor(getattr(experts, f"{name}_bias")) for name in products]
                tensors[f"{stack}_bias"] = form.join(biases).to(self._dtype)
        return tensors


def _activation_of(module: torch.nn.Module) -> dict[str, Any] | None:
    """As keywords of `moe.Experts`. None if the library lacks it."""
    if type(module).__name__ == "GptOssExperts":
        return {"clamped_gate": _moe_options.ClampedGate(limit=module.limit, alpha=module.alpha)}
    name = _ACTIVATIONS.get(type(getattr(module, "act_fn", None)))
    has_usual_gate = type(module)._apply_gate is _default_apply_gate
    return {"activation": name} if name and has_usual_gate else None
