"""A checkpoint as the state dict of a float model, none of whose tensors has been read yet."""

from __future__ import annotations

import math
import mmap
import re
from pathlib import Path

import torch
from transformers.modeling_utils import str_to_torch_dtype

from narrowgauge import _core
from narrowgauge._errors import CheckpointError
from narrowgauge.transformers._tracing import Tracers, has_whole_rows, rows_of

_LARGE_BYTES = 1 << 20
_EXPERT_WEIGHT = re.compile(r"(?P<module>.*\.experts\.\d+\.\w+)\.weight")


class _Entry:
    """transformers loads an entry of a state dict as `entry[...].to(device, dtype)`."""

    dtype: torch.dtype

    def __getitem__(self, _: object) -> _Entry:
        return self

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)


class _PlainEntry(_Entry):
    def __init__(self, stored: _core.StoredTensor) -> None:
        if stored.type_name not in str_to_torch_dtype:
            raise CheckpointError(
                f'tensor "{stored.name}" is {stored.type_name}, which transformers does not load'
            )
        self._stored = stored
        self.dtype = str_to_torch_dtype[stored.type_name]

    def to(self, device: object, dtype: torch.dtype | None) -> torch.Tensor:
        tensor = _empty(self._stored.shape, self.dtype)
        self._stored.copy_to(tensor.view(-1).view(torch.uint8).numpy())
        return tensor.to(dtype)


def _empty(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    """Large ones get pages of their own. In the heap they would leave holes between the layers."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape).detach()


class _TracedEntry(_Entry):
    dtype = torch.int64

    def __init__(self, tracer: torch.Tensor) -> None:
        self._tracer = tracer

    def to(self, device: object, dtype: torch.dtype | None) -> torch.Tensor:
        return self._tracer


class Checkpoint:
    """The library's readers find its quantized modules. Each is a tracer in `state_dict`."""

    def __init__(self, folder: Path, *, weight_only: bool) -> None:
        self._files = _core.OpenCheckpoint(folder, weight_only)
        self._tracers: Tracers[_core.StoredWeight] = Tracers()
        inventory = self._files.inventory
        self.warnings = set(inventory.warnings)
        if (folder / "adapter_config.json").exists():
            self.warnings.add(
                "the folder's peft adapter is not applied, as transformers would apply it; merge "
                "it into the weights first"
            )
        self.state_dict: dict[str, _Entry] = {
            **{stored.name: self._other_entry(stored) for stored in inventory.others},
            **{module.float_name: self._quantized_entry(module) for module in inventory.modules},
        }

    def shape(self, tracer: torch.Tensor) -> list[int] | None:
        """Of the floats that it stands for. None unless it has whole rows, or whole columns."""
        if has_whole_rows(tracer):
            sources, _ = self._tracers.trace(tracer)
            columns = {source.shape[1] for source in sources}
            return [*tracer.shape[:-1], *columns] if len(columns) == 1 else None
        if tracer.ndim >= 2 and has_whole_rows(tracer.mT) and (shape := self.shape(tracer.mT)):
            return [*shape[:-2], shape[-1], shape[-2]]
        return None

    def is_quantized(self, tracer: torch.Tensor) -> bool:
        sources, _ = self._tracers.trace(tracer if has_whole_rows(tracer) else tracer.mT)
        return any(source.is_quantized for source in sources)

    def weight(self, tracer: torch.Tensor) -> _core.QuantizedWeight:
        """The stored codes and scales of one matrix with whole rows."""
        sources, rows = self._tracers.trace(tracer)
        if any(source.limits_scales for source in sources):
            self.warnings.add(
                "the scales of activations are computed without the checkpoint's upper bound or "
                "rounding to powers of two"
            )
        return rows_of([source.read() for source in sources], rows)

    def values(self, tracer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What `dequantize` gives for it."""
        if not has_whole_rows(tracer):
            return self.values(tracer.mT, dtype).mT.contiguous()
        if tracer.ndim > 2:
            return torch.stack([self.values(matrix, dtype) for matrix in tracer])
        sources, rows = self._tracers.trace(tracer)
        parts = [torch.from_dlpack(source.values().export()).to(dtype) for source in sources]
        return torch.cat(parts)[rows]

    def _tracer(self, weight: _core.StoredWeight) -> torch.Tensor:
        return self._tracers.add(weight, weight.shape[0])

    def _quantized_entry(self, module: _core.QuantizedModule) -> _Entry:
        tracers = torch.stack([self._tracer(weight) for weight in module.weights])
        if not module.is_stack:
            return _TracedEntry(tracers[0])
        return _TracedEntry(tracers.mT if module.is_transposed_stack else tracers)

    def _other_entry(self, stored: _core.StoredTensor) -> _Entry:
        # It may be stacked with experts that are quantized, and only tracers stack with tracers.
        expert = _EXPERT_WEIGHT.fullmatch(stored.name)
        if expert and len(stored.shape) == 2:
            return _TracedEntry(self._tracer(self._files.float_weight(expert["module"])))
        return _PlainEntry(stored)
