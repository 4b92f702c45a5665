"""A plugin that gives vLLM `--quantization narrowgauge`. Without that option it does nothing."""

__all__ = ["register"]


def register() -> None:
    """Makes the option known. vLLM calls this in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from narrowgauge.vllm._config import NAME, NarrowgaugeConfig

    register_quantization_config(NAME)(NarrowgaugeConfig)
