"""vLLM's linear layers and output head, on our products."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from narrowgauge._errors import CheckpointError
from narrowgauge.torch import Linear
from narrowgauge.vllm import _intake
from narrowgauge.vllm._catalogue import Catalogue
from narrowgauge.vllm._options import Options
from narrowgauge.vllm._reload import ReloadRefusal

ShardId = str | int | tuple[int, ...] | None


class NarrowgaugeLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Serves one layer, whose products it packs as soon as its last tensor has arrived."""

    def __init__(self, modules: list[str], catalogue: Catalogue, options: Options) -> None:
        self._catalogue = catalogue
        self._math = options.math
        self._parts = [catalogue.intake(each, weight_only=options.weight_only) for each in modules]
        self._shard_ids: dict[int, ShardId] = {}

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        # The layer may have more outputs, as it counts padding and repeated heads.
        room = output_size
        for part in self._parts:
            part.require_shape(min(part.outline.out_features, room), input_size)
            room -= part.outline.out_features
        self._inputs = input_size_per_partition
        self._outputs = sum(output_partition_sizes)
        self._shard = extra_weight_attrs["weight_loader"]
        self._device = get_current_vllm_config().device_config.device
        layer.reload_refusal = ReloadRefusal()
        self._inlets = _intake.add_inlets(
            layer, self._parts, functools.partial(self._loader, layer)
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        for part in self._parts:
            part.require_complete()
        while self._inlets:
            delattr(layer, self._inlets.pop())
        # vLLM's own code reads a layer's type and device from its weight.
        empty = torch.empty(0, dtype=layer.params_dtype, device=self._device)
        layer.weight = torch.nn.Parameter(empty, requires_grad=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        outputs = [product(x) for product in layer.products]
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return y if bias is None else y + bias

    def _loader(self, layer: Any, suffix: str) -> Callable[..., None]:
        def load(param: Any, loaded_weight: torch.Tensor, loaded_shard_id: ShardId = None) -> None:
            self._catalogue.check_claims()
            index = self._part_index(layer, loaded_shard_id)
            self._shard_ids[index] = loaded_shard_id
            self._parts[index].put(suffix, loaded_weight)
            if all(part.is_complete for part in self._parts):
                self._pack(layer)

        return load

    def _part_index(self, layer: Any, shard_id: ShardId) -> int:
        if shard_id is None:
            return 0
        if isinstance(shard_id, str):
            return int(layer.shard_ids.index(shard_id))
        if len(self._parts) == len(layer.shard_ids) and isinstance(shard_id, int):
            return shard_id
        # One module fills several of the layer's shards.
        first = shard_id[0] if isinstance(shard_id, tuple) else shard_id
        ends = itertools.accumulate(part.outline.out_features for part in self._parts)
        return sum(end <= sum(layer.output_sizes[:first]) for end in ends)

    def _pack(self, layer: Any) -> None:
        inputs = self._kept_inputs()
        weights = []
        for part, rows in zip(self._parts, self._kept_rows(layer), strict=True):
            # Latent attention recovers this weight by multiplying the identity by it.
            part.weight_only |= getattr(layer, "is_mla_kv_b_proj", False)
            weights.append(part.read(rows, inputs))
        layer.products = torch.nn.ModuleList(
            Linear(weight, device=self._device, math=self._math)
            for weight in _intake.join_neighbours(weights)
        )

    def _kept_inputs(self) -> range:
        outline = self._parts[0].outline
        if self._inputs == outline.in_features:
            return range(self._inputs)
        numbers = _intake.kept_numbers(self._shard, outline.in_features, [self._inputs])
        return _intake.as_range(numbers, self._inputs, outline.name)

    def _kept_rows(self, layer: Any) -> list[list[int]]:
        kept = [self._rows_of(index) for index in range(len(self._parts))]
        count = sum(map(len, kept))
        if isinstance(layer, ParallelLMHead):
            kept[-1] += [_intake.PADDING] * (self._outputs - count)
        elif count != self._outputs:
            raise CheckpointError(
                f'vLLM\'s "{layer.prefix}" has {self._outputs} outputs on this rank, but the '
                f"checkpoint fills {count}"
            )
        return kept

    def _rows_of(self, index: int) -> list[int]:
        outline, shard_id = self._parts[index].outline, self._shard_ids[index]
        if self._inputs < outline.in_features:
            return list(range(outline.out_features))
        shard = self._shard
        if shard_id is not None:
            shard = functools.partial(shard, loaded_shard_id=shard_id)
        return _intake.kept_numbers(shard, outline.out_features, [self._outputs])
