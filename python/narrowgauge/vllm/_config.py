"""What vLLM asks about a quantization. Every vLLM process imports this, so it imports little."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from narrowgauge._errors import InvalidArgument
from narrowgauge.vllm._catalogue import Catalogue
from narrowgauge.vllm._options import Options

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

NAME = "narrowgauge"

# Only names under "vllm" reach its log.
_logger = init_logger(f"vllm.{NAME}")


class NarrowgaugeConfig(QuantizationConfig):  # type: ignore[misc]
    """Ignores the settings that vLLM passes: the readers take them from the model's folder."""

    def __init__(self) -> None:
        super().__init__()
        self._model = ""
        self._revision: str | None = None
        self._mappers: list[WeightsMapper] = []
        self._catalogue: Catalogue | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_catalogue": None}

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> NarrowgaugeConfig:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        """Keeps the act-order, which vLLM would drop."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self._model, self._revision = model_name, revision

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        if hf_to_vllm_mapper not in self._mappers:
            self._mappers.append(hf_to_vllm_mapper)
            self._catalogue = None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        """None leaves a layer to vLLM."""
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import (
            ParallelLMHead,
            VocabParallelEmbedding,
        )

        from narrowgauge.vllm._linear import NarrowgaugeLinearMethod
        from narrowgauge.vllm._moe import NarrowgaugeMoeMethod

        catalogue = self._open_catalogue()
        if isinstance(layer, Attention | MLAAttention):
            return self._cache_method(layer.kv_cache_dtype, catalogue.kv_cache)

        options = Options.parse(get_current_vllm_config().additional_config.get(NAME, {}))
        if isinstance(layer, RoutedExperts):
            is_ours = catalogue.claim_experts(prefix)
            return NarrowgaugeMoeMethod(layer.moe_config, catalogue, options) if is_ours else None

        modules = catalogue.claim_linear(prefix, self.packed_modules_mapping)
        if not modules:
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, LinearBase | ParallelLMHead):
            return NarrowgaugeLinearMethod(modules, catalogue, options)
        kind = "an embedding" if isinstance(layer, VocabParallelEmbedding) else type(layer).__name__
        raise InvalidArgument(
            f'"{prefix}" is quantized, but is {kind}; inside vLLM only linear layers, experts and '
            "the output head can be"
        )

    def _cache_method(self, cache_type: str, calibrated_for: str) -> QuantizeMethodBase | None:
        """The cache is vLLM's. It gets the checkpoint's scales if it holds e4m3 codes."""
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        if cache_type not in ("fp8", "fp8_e4m3"):
            return None
        if calibrated_for not in ("", "fp8"):
            raise InvalidArgument(
                f"the KV cache is {cache_type}, but the checkpoint's scales for it were calibrated "
                f"for {calibrated_for}"
            )
        return BaseKVCacheMethod(self)

    def _open_catalogue(self) -> Catalogue:
        if self._catalogue is None:
            self._catalogue = Catalogue(self._folder(), self._rename, _logger.warning_once)
        return self._catalogue

    def _rename(self, name: str) -> str:
        for mapper in self._mappers:
            name = mapper.map_name(name) or name
        return name

    def _folder(self) -> Path:
        """The tensors' headers are needed to build the model, which is before vLLM downloads."""
        from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

        if Path(self._model).is_dir():
            return Path(self._model)
        loading = get_current_vllm_config().load_config
        for pattern in ("*.json", "*.safetensors"):
            folder = download_weights_from_hf(
                self._model,
                loading.download_dir,
                [pattern],
                self._revision,
                ignore_patterns=loading.ignore_patterns,
            )
        return Path(folder)
