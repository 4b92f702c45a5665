"""Receives the tensors that vLLM's loaders bring. It needs no vLLM.

vLLM's parameters cannot hold every checkpoint: merged modules would have to share one format and
one act-order, and experts one input scale. So ours are empty, and their loaders pass each tensor
to its module's `Intake`. vLLM's own loader for the layer then shards the numbers of the module's
rows and columns, which tells what this rank keeps.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from narrowgauge import _arrays, _core, _values
from narrowgauge._errors import CheckpointError
from narrowgauge._weight import QuantizedWeight, unwrap, wrap

PADDING = -1
"""In place of a row's number, a row of zeros."""


class Intake:
    """Holds one module's tensors until they are read."""

    def __init__(
        self, checkpoint: _core.RelayedCheckpoint, module: str, *, weight_only: bool
    ) -> None:
        self.outline = checkpoint.outline(module, weight_only)
        self.weight_only = weight_only
        self._checkpoint = checkpoint
        self._awaited = {tensor.suffix: tensor for tensor in self.outline.tensors}
        self._arrived: dict[str, _core.Tensor] = {}

    @property
    def is_complete(self) -> bool:
        return not self._awaited

    def put(self, suffix: str, tensor: torch.Tensor) -> None:
        name = self.outline.name + suffix
        if suffix not in self._awaited:
            raise CheckpointError(
                f'vLLM loads "{name}" a second time, or though it is no part of the weight'
            )
        stored = self._awaited[suffix]
        kind, shape = _values.type_name(tensor.dtype), list(tensor.shape)
        if (kind, shape) != (stored.type, stored.shape):
            raise CheckpointError(
                f'vLLM loads "{name}" as {kind} {shape}, but the checkpoint has it as '
                f"{stored.type} {stored.shape}"
            )
        dense = tensor.detach().cpu().contiguous()
        self._arrived[suffix] = _arrays.view(dense.reshape(-1).view(torch.uint8))
        del self._awaited[suffix]

    def require_complete(self) -> None:
        if self._awaited:
            raise CheckpointError(
                f'vLLM has not loaded "{self.outline.name}{min(self._awaited)}"; the load format '
                "must be one that reads the checkpoint's safetensors"
            )

    def require_shape(self, outputs: int, inputs: int) -> None:
        shape = [self.outline.out_features, self.outline.in_features]
        if shape != [outputs, inputs]:
            raise CheckpointError(
                f'"{self.outline.name}" holds a weight {shape}, but vLLM\'s model needs '
                f"{[outputs, inputs]}"
            )

    def read(self, rows: Sequence[int], inputs: range) -> QuantizedWeight:
        """A rank's share of the weight. The tensors are let go."""
        arrived, self._arrived = self._arrived, {}
        share = _core.WeightShare(rows, inputs.start, len(inputs))
        return wrap(self._checkpoint.read(self.outline.name, arrived, share, self.weight_only))


def add_inlets(
    layer: torch.nn.Module,
    intakes: Iterable[Intake],
    loader_for: Callable[[str], Callable[..., Any]],
    prefix: str = "",
) -> list[str]:
    """Gives a layer an empty parameter for each suffix of the modules, and returns their names."""
    tensors = {each.suffix: each for intake in intakes for each in intake.outline.tensors}
    names = []
    for suffix, tensor in tensors.items():
        inlet = _parameter(torch.empty(0, dtype=getattr(torch, tensor.type)))
        inlet.weight_loader = loader_for(suffix)
        if tensor.channel_axis is not None:
            # By this, models such as Falcon reorder the heads of a merged module.
            inlet.output_dim = tensor.channel_axis
        names.append(prefix + suffix.removeprefix("."))
        layer.register_parameter(names[-1], inlet)
    return names


def kept_numbers(
    load: Callable[[Any, torch.Tensor], object], count: int, shape: Sequence[int]
) -> list[int]:
    """Those of `count` rows or columns that a loader puts in a parameter of this shape."""
    probe = _parameter(torch.zeros(shape, dtype=torch.int64, device="cpu"))
    probe.output_dim = probe.input_dim = 0
    load(probe, torch.arange(1, count + 1, device="cpu"))
    numbers: list[int] = (probe[probe > 0] - 1).tolist()
    return numbers


def as_range(numbers: list[int], count: int, module: str) -> range:
    """A rank's inputs, which must be so many neighbours."""
    run = range(numbers[0], numbers[0] + count) if numbers else range(0)
    if not run or list(run) != numbers:
        raise CheckpointError(
            f'vLLM gives this rank {len(numbers)} inputs of "{module}", but they must be a run '
            f"of {count}"
        )
    return run


def join_neighbours(parts: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
    """As few products as give every part's own result."""
    return [wrap(each) for each in _core.join_neighbours([unwrap(part) for part in parts])]


def _parameter(data: torch.Tensor) -> Any:
    return torch.nn.Parameter(data, requires_grad=False)
