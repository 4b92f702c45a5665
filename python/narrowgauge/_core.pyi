import enum
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

__version__: str
MAX_THREADS: int

# Tensors and devices

class Tensor:
    @staticmethod
    def view(array: object, holds_bfloat16: bool = False) -> Tensor: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> Device: ...
    def export(self) -> Any: ...

class Device:
    name: str
    is_host: bool
    index: int
    @staticmethod
    def named(name: str, /) -> Device: ...

class Hardware:
    name: str
    processors: int
    compute_capability: int
    @staticmethod
    def of(device: Device, /) -> Hardware: ...
    @staticmethod
    def named(name: str, /) -> Hardware: ...

class Context:
    def __init__(self, device: Device, threads: int = 0, stream: int | None = None) -> None: ...
    @property
    def hardware(self) -> Hardware: ...
    def allocate(self, dtype: str, shape: Sequence[int], /) -> Tensor: ...
    def copy(self, source: Tensor, destination: Tensor, /) -> None: ...
    def synchronize(self) -> None: ...

class CacheStatus:
    folder: Path | None
    entries: int
    bytes: int
    writable: bool

def cuda_driver_version() -> str: ...
def cuda_device_count() -> int: ...
def set_nvrtc_folder(folder: os.PathLike[str], /) -> None: ...
def nvrtc_version() -> str: ...
def nvrtc_path() -> Path: ...
def cache_status() -> CacheStatus: ...

# Formats and Linear

class Scheme:
    name: str
    @staticmethod
    def named(name: str, /) -> Scheme: ...
    @staticmethod
    def names() -> list[str]: ...
    def with_group_size(self, columns: int, /) -> Scheme: ...
    def weight_only(self) -> Scheme: ...

class QuantizedWeight:
    scheme: Scheme
    out_features: int
    in_features: int

def quantize(weight: Tensor, scheme: Scheme, /) -> QuantizedWeight: ...
def dequantize(weight: QuantizedWeight, /) -> Tensor: ...

class Refusal:
    kernel: str
    reason: str

class KernelChoice:
    kernel: str
    stages_input: bool
    refusals: list[Refusal]

class Linear:
    out_features: int
    in_features: int
    def __init__(self, weight: QuantizedWeight, device: Device, bias: Tensor | None) -> None: ...
    def forward(self, context: Context, x: Tensor, y: Tensor, /) -> None: ...
    def prepare(self, context: Context, max_rows: int, dtype: str, /) -> None: ...
    def explain(self, context: Context, rows: int, dtype: str, /) -> KernelChoice: ...

# Models

class ProjectionDescription:
    name: str
    count: int
    out_features: int
    in_features: int
    scheme: Scheme
    element: str
    bytes: int
    def explain(self, rows: int, hardware: Hardware, /) -> KernelChoice: ...

class ModelDescription:
    architecture: str
    parameters: int
    layers: int
    hidden_size: int
    query_heads: int
    key_value_heads: int
    head_size: int
    vocabulary: int
    max_context: int
    device: Device
    dtype: str
    checkpoint_dtype: str
    projections: list[ProjectionDescription]
    weight_bytes: int
    weight_bytes_per_token: int
    cache_bytes_per_token: int
    device_reason: str
    warnings: list[str]

class LoadOptions:
    device: Device | None
    scheme: Scheme | None
    head_scheme: Scheme | None
    dtype: str | None
    max_context: int | None
    threads: int
    progress: Callable[[int, int], None]

class Model:
    description: ModelDescription
    def logits(self, context: Context, tokens: Sequence[int], /) -> Tensor: ...

def check_config(folder: os.PathLike[str], /) -> None: ...
def load_model(folder: os.PathLike[str], options: LoadOptions, /) -> Model: ...
def describe_model(folder: os.PathLike[str], options: LoadOptions, /) -> ModelDescription: ...
def random_model_names() -> list[str]: ...
def make_random_model(name: str, options: LoadOptions, /) -> Model: ...
def describe_random_model(name: str, options: LoadOptions, /) -> ModelDescription: ...

class GenerationOptions:
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop_tokens: list[int]
    ignore_model_stop_tokens: bool

class FinishReason(enum.Enum):
    stop_token = 0
    max_tokens = 1
    context_full = 2

class Generator:
    finish_reason: FinishReason | None
    def __init__(
        self, model: Model, context: Context, prompt: Sequence[int], options: GenerationOptions, /
    ) -> None: ...
    def next(self) -> int | None: ...

# Benchmarks

class LinearCase:
    scheme: Scheme
    out_features: int
    in_features: int
    rows: list[int]
    dtype: str
    kernel: str

class LinearTiming:
    rows: int
    kernel: str
    refusal: str
    seconds: float | None
    prequantized_seconds: float | None

class LinearResult:
    packed_bytes: int
    read_seconds: float
    timings: list[LinearTiming]

def prepare_linear(context: Context, cases: Sequence[LinearCase], /) -> None: ...
def time_linear(context: Context, case: LinearCase, /) -> LinearResult: ...
def read_seconds(context: Context, size: int, /) -> float: ...
def cold_copies(size: int, /) -> int: ...
