"""vLLM's routed experts, on our products. Routing and shared experts stay vLLM's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from narrowgauge._errors import InvalidArgument
from narrowgauge._weight import QuantizedWeight
from narrowgauge.moe import Experts
from narrowgauge.torch import Moe
from narrowgauge.vllm import _intake
from narrowgauge.vllm._catalogue import Catalogue
from narrowgauge.vllm._options import Options
from narrowgauge.vllm._reload import ReloadRefusal

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")

# vLLM calls the gate w1, the up projection w3, or w1 if there is no gate, and down w2.
_SHARDS_BY_PREFIX = {"w13_": ("w1", "w3"), "w2_": ("w2",)}


class NarrowgaugeMoeMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Serves one layer's experts on this rank, and packs them once the last tensor has arrived."""

    def __init__(self, moe: Any, catalogue: Catalogue, options: Options) -> None:
        super().__init__(moe)
        self._catalogue = catalogue
        self._options = options

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        """Our kernels take any size."""
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._activation = _activation_of(layer)
        self._width = intermediate_size_per_partition
        self._shard = extra_weight_attrs["weight_loader"]
        self._device = get_current_vllm_config().device_config.device
        layer.reload_refusal = ReloadRefusal()
        self._experts = _local_experts(layer)
        self._intakes = self._open_intakes(layer)
        self._awaited = len(self._intakes)

        self._inlets = []
        loader_for = functools.partial(self._loader, layer)
        for prefix, shards in _SHARDS_BY_PREFIX.items():
            intakes = [each for (shard, _), each in self._intakes.items() if shard in shards]
            self._inlets += _intake.add_inlets(layer, intakes, loader_for, prefix)

    def process_weights_after_loading(self, layer: Any) -> None:
        for intake in self._intakes.values():
            intake.require_complete()
        while self._inlets:
            delattr(layer, self._inlets.pop())

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if layer.expert_map is not None:
            # A slot of -1 is skipped: that of another rank's expert, or of a padding token.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return layer.product(x, topk_ids, topk_weights)

    def _open_intakes(self, layer: Any) -> dict[tuple[str, int], _intake.Intake]:
        """By vLLM's name for the projection, and the expert's global id."""
        leaves = {"w1": layer.ckpt_gate_proj_name, "w2": layer.ckpt_down_proj_name}
        if self.moe.is_act_and_mul:
            leaves["w3"] = layer.ckpt_up_proj_name
        intakes = {}
        for shard, leaf in leaves.items():
            shape = self.moe.intermediate_size, layer.hidden_size
            outputs, inputs = shape[::-1] if shard == "w2" else shape
            for expert in self._experts:
                module = f"{layer.layer_name}.{expert}.{leaf}"
                intake = self._catalogue.intake(module, weight_only=self._options.weight_only)
                intake.require_shape(outputs, inputs)
                intakes[shard, expert] = intake
        return intakes

    def _loader(self, layer: Any, suffix: str) -> Callable[..., bool]:
        def load(
            param: Any,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            self._catalogue.check_claims()
            intake = self._intakes.get((shard_id, expert_id))
            if intake is None:
                return False
            intake.put(suffix, loaded_weight)
            if intake.is_complete:
                self._awaited -= 1
            if self._awaited == 0:
                self._pack(layer)
            return True

        return load

    def _pack(self, layer: Any) -> None:
        channels, hidden = self._kept_channels(layer), range(layer.hidden_size)

        def read(shard: str, rows: range, inputs: range) -> list[QuantizedWeight]:
            return [self._intakes[shard, expert].read(rows, inputs) for expert in self._experts]

        has_gate = self.moe.is_act_and_mul
        experts = Experts(
            gate=read("w1", channels, hidden) if has_gate else None,
            up=read("w3" if has_gate else "w1", channels, hidden),
            down=read("w2", hidden, channels),
            activation=self._activation,
        )
        layer.product = Moe(experts, device=self._device, math=self._options.math)

    def _kept_channels(self, layer: Any) -> range:
        def shard(probe: Any, numbers: torch.Tensor) -> None:
            self._shard(probe, numbers[:, None], "w13_weight", "w1", self._experts[0])

        halves = 2 if self.moe.is_act_and_mul else 1
        shape = [len(self._experts), halves * self._width, 1]
        numbers = _intake.kept_numbers(shard, self.moe.intermediate_size, shape)
        return _intake.as_range(numbers, self._width, layer.layer_name)


def _local_experts(layer: Any) -> list[int]:
    """The global ids of this rank's experts, in the order of their local ones."""
    manager = layer.expert_map_manager
    experts = list(filter(manager.is_local_expert, range(layer.global_num_experts)))
    if not experts:
        raise InvalidArgument(
            f'the {layer.global_num_experts} experts of "{layer.layer_name}" leave none for one of '
            f"the {layer.moe_config.ep_size} ranks"
        )
    return sorted(experts, key=manager.map_global_to_local)


def _activation_of(layer: Any) -> str:
    """Raises unless the plugin computes what the layer's experts do."""
    name: str = layer.activation.value.removesuffix("_no_mul")
    if name not in _ACTIVATIONS:
        raise InvalidArgument(
            f'the experts of "{layer.layer_name}" use {name}, but inside vLLM the activation must '
            f"be one of {', '.join(_ACTIVATIONS)}"
        )
    settings = {
        "has_bias": layer.moe_config.has_bias,
        "swiglu_limit": layer.swiglu_limit,
        "swiglu_alpha": layer.swiglu_alpha,
        "swiglu_beta": layer.swiglu_beta,
        "apply_router_weight_on_input": layer.apply_router_weight_on_input,
    }
    for setting, value in settings.items():
        if value:
            raise InvalidArgument(
                f'the experts of "{layer.layer_name}" have {setting}={value}, which cannot be run '
                "inside vLLM"
            )
    return name
