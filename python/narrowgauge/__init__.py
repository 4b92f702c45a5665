"""Transformer layers and models in low precision, on a CPU or an NVIDIA GPU."""

from narrowgauge import _nvrtc, attention, distributed, moe, ops, weights
from narrowgauge._activations import QuantizedTensor, Quantizer
from narrowgauge._adapter import Adapter, AdapterPart
from narrowgauge._attention import Attention
from narrowgauge._attention_batch import AttentionBatch
from narrowgauge._attention_layers import CrossAttention, SelfAttention
from narrowgauge._core import __version__
from narrowgauge._errors import CheckpointError, DeviceError, Error, InvalidArgument
from narrowgauge._generation import Generation
from narrowgauge._joint_attention import JointAttention
from narrowgauge._kv_cache import CacheLayer, KvCache
from narrowgauge._latent_attention import LatentAttention
from narrowgauge._linear import KernelChoice, Linear
from narrowgauge._model import Model, load
from narrowgauge._moe import Moe, MoeAdapter
from narrowgauge._scheme import Quantization, Scheme
from narrowgauge._weight import QuantizedWeight, quantize

__all__ = [
    "Adapter",
    "AdapterPart",
    "Attention",
    "AttentionBatch",
    "CacheLayer",
    "CheckpointError",
    "CrossAttention",
    "DeviceError",
    "Error",
    "Generation",
    "InvalidArgument",
    "JointAttention",
    "KernelChoice",
    "KvCache",
    "LatentAttention",
    "Linear",
    "Model",
    "Moe",
    "MoeAdapter",
    "Quantization",
    "QuantizedTensor",
    "QuantizedWeight",
    "Quantizer",
    "Scheme",
    "SelfAttention",
    "__version__",
    "attention",
    "distributed",
    "load",
    "moe",
    "ops",
    "quantize",
    "weights",
]

_nvrtc.use_wheel()
