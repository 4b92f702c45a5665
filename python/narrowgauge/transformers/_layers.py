"""The layers that take the place of a model's own."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from transformers.pytorch_utils import Conv1D

import narrowgauge.torch
from narrowgauge._weight import QuantizedWeight

Tensors = dict[str, torch.Tensor]
"""A module's parameters, by its own names for them. A weight may be a tracer."""
ToWeight = Callable[[torch.Tensor], QuantizedWeight]
"""From `[N, K]` floats, or a tracer."""
ToMatrices = Callable[[list[QuantizedWeight]], list[torch.Tensor]]
"""The other way, for weights that will be stacked: all become floats, or all tracers."""


class Placement(TypedDict):
    device: torch.device
    math: str
    dtype: torch.dtype


class Layer(abc.ABC):
    """It is made of the parameters of a module of transformers, and gives them back."""

    @classmethod
    @abc.abstractmethod
    def replaces(cls, module: torch.nn.Module) -> bool:
        """Whether it computes what the module does."""

    @classmethod
    @abc.abstractmethod
    def of(
        cls, module: torch.nn.Module, tensors: Tensors, to_weight: ToWeight, placement: Placement
    ) -> Layer: ...

    @abc.abstractmethod
    def original_tensors(self, to_matrices: ToMatrices) -> Tensors: ...


class Linear(narrowgauge.torch.Linear, Layer):
    is_transposed = False
    """Whether it replaced a `Conv1D`, whose weight is `[K, N]`."""

    @classmethod
    def replaces(cls, module: torch.nn.Module) -> bool:
        # A subclass may compute anything. Falcon's only adds its bias apart.
        return type(module) in (torch.nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"

    @classmethod
    def of(
        cls, module: torch.nn.Module, tensors: Tensors, to_weight: ToWeight, placement: Placement
    ) -> Linear:
        is_transposed = isinstance(module, Conv1D)
        matrix = tensors["weight"].mT if is_transposed else tensors["weight"]
        layer = cls(to_weight(matrix), tensors.get("bias"), **placement)
        layer.is_transposed = is_transposed
        return layer

    def original_tensors(self, to_matrices: ToMatrices) -> Tensors:
        (matrix,) = to_matrices([self.quantized_weight()])
        tensors = {"weight": matrix.mT if self.is_transposed else matrix}
        if self.bias is not None:
            tensors["bias"] = self.bias.to("cpu", self._dtype, copy=True)
        return tensors


class Float32Linear(Linear):
    """For a module that a model of 16 bits keeps in float32, as T5 does lest it overflow."""

    def forward(self, x: torch.Tensor) -> Any:
        return super().forward(x.to(self._dtype))
