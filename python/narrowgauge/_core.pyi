import enum
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

__version__: str
MAX_THREADS: int

# Tensors and devices

class Tensor:
    @staticmethod
    def view(array: object, holds: str | None = None, columns: int | None = None) -> Tensor: ...
    def as_bytes(self) -> Tensor: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> Device: ...
    def export(self) -> Any: ...

def bit_width(dtype: str, /) -> int: ...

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

# Formats

class ZeroPoints(enum.Enum):
    none = 0
    integer = 1
    offset = 2

class ScaleRule(enum.Enum):
    ratio_ceil = 0
    floor = 1
    rounded = 2
    ceil = 3

class ScaleLayout(enum.Enum):
    row_major = 0
    swizzled_128x4 = 1
    swizzled_8x4 = 2

class Math(enum.Enum):
    exact = 0
    fast = 1

class Block:
    rows: int
    columns: int
    def __init__(self, rows: int, columns: int, /) -> None: ...

class Clamp:
    def __init__(self, low: float, high: float, /) -> None: ...

class Quantization:
    element: str
    block: Block
    scale_type: str
    zero_points: ZeroPoints
    outer_block: Block | None
    scale_rule: ScaleRule

class Scheme:
    name: str
    weights: Quantization | None
    activations: Quantization | None
    @staticmethod
    def named(name: str, /) -> Scheme: ...
    @staticmethod
    def names() -> list[str]: ...
    def with_group_size(self, columns: int, /) -> Scheme: ...

class WeightTensors:
    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    outer_scales: Tensor | None
    groups: Tensor | None
    input_multipliers: Tensor | None
    input_scale: float | None
    input_zero_point: int
    def __init__(self, codes: Tensor, /) -> None: ...

class QuantizedWeight:
    scheme: Scheme
    tensors: WeightTensors
    out_features: int
    in_features: int
    def __init__(self, scheme: Scheme, tensors: WeightTensors, /) -> None: ...

def quantize(weight: Tensor, scheme: Scheme, /) -> QuantizedWeight: ...
def dequantize(weight: QuantizedWeight, /) -> Tensor: ...

# Weight preparation

_Rows = TypeVar("_Rows", QuantizedWeight, Tensor)

class Shard:
    def __init__(self, rank: int, ranks: int, multiple: int, /) -> None: ...

class ChannelQuantized:
    codes: Tensor
    scales: Tensor

class WordPacking(enum.Enum):
    bits4 = 0
    bits8 = 1
    awq = 2

class MixedInputLayout:
    def __init__(self, element: str, activation_bits: int, architecture: int, /) -> None: ...

def join(parts: Sequence[QuantizedWeight], /) -> QuantizedWeight: ...
def pad(weight: _Rows, shape: Sequence[int], /) -> _Rows: ...
def column_parallel_shard(weight: QuantizedWeight, shard: Shard, /) -> QuantizedWeight: ...
def row_parallel_shard(weight: QuantizedWeight, shard: Shard, /) -> QuantizedWeight: ...
def reorder_head_major_qkv(weight: _Rows, heads: int, /) -> _Rows: ...
def quantize_per_channel(weight: Tensor, element: str, /) -> ChannelQuantized: ...
def quantize_fp8_rowwise(weight: Tensor, clamp: Clamp | None, /) -> ChannelQuantized: ...
def unpack_int32(words: Tensor, packing: WordPacking, /) -> Tensor: ...
def pack_int32(codes: Tensor, packing: WordPacking, /) -> Tensor: ...
def to_signed(codes: Tensor, bits: int, element: str, /) -> Tensor: ...
def zero_offsets(zeros: Tensor, scales: Tensor, bits: int, /) -> Tensor: ...
def to_mixed_input_layout(codes: Tensor, layout: MixedInputLayout, /) -> Tensor: ...
def from_mixed_input_layout(data: Tensor, layout: MixedInputLayout, /) -> Tensor: ...
def swizzle_scales(scales: Tensor, layout: ScaleLayout, /) -> Tensor: ...
def unswizzle_scales(swizzled: Tensor, layout: ScaleLayout, shape: Sequence[int], /) -> Tensor: ...
def shuffle_rows(matrix: Tensor, epilogue_tile: int, /) -> Tensor: ...
def unshuffle_rows(matrix: Tensor, epilogue_tile: int, /) -> Tensor: ...

# Operations

class Activation(enum.Enum):
    identity = 0
    relu = 1
    silu = 2
    gelu = 3
    gelu_tanh = 4

class NormKind(enum.Enum):
    rms = 0
    layer = 1

class QuantizedFormat:
    quantization: Quantization
    scale_layout: ScaleLayout
    def __init__(self, quantization: Quantization, axis: int, layout: ScaleLayout, /) -> None: ...

class QuantizedTensor:
    zeros: Tensor | None
    outer_scales: Tensor | None
    sums: Tensor | None
    def __init__(self, format: QuantizedFormat, codes: Tensor, scales: Tensor, /) -> None: ...

class StaticScale:
    value: float | Tensor
    zero_point: int
    def __init__(self, value: float | Tensor, reciprocal: bool, zero_point: int, /) -> None: ...

class QuantizeOptions:
    scale: StaticScale | None
    clamp: Clamp | None
    upper_bound: float | None
    power_of_two_scales: bool

class NormOptions:
    kind: NormKind
    epsilon: float
    axes: int
    weight: Tensor | None
    bias: Tensor | None
    one_pass: bool
    residual: Tensor | None
    residual_sum: Tensor | None

def scale_shapes(
    format: QuantizedFormat, shape: Sequence[int], /
) -> tuple[list[int], list[int] | None]: ...
def quantize_tensor(
    context: Context, x: Tensor, y: QuantizedTensor, options: QuantizeOptions, /
) -> None: ...
def dequantize_tensor(context: Context, x: QuantizedTensor, y: Tensor, /) -> None: ...
def norm(
    context: Context,
    x: Tensor,
    y: Tensor | QuantizedTensor,
    options: NormOptions,
    /,
    *quantize_options: QuantizeOptions,
) -> None: ...
def gated_activation(
    context: Context,
    x: Tensor,
    y: Tensor | QuantizedTensor,
    activation: Activation,
    /,
    *quantize_options: QuantizeOptions,
) -> None: ...

# Linear

class InputForm:
    format: QuantizedFormat
    options: QuantizeOptions
    needs_sums: bool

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
    def __init__(
        self, weight: QuantizedWeight, device: Device, bias: Tensor | None, math: Math
    ) -> None: ...
    def input_form(self) -> InputForm | None: ...
    def forward(
        self,
        context: Context,
        x: Tensor | QuantizedTensor,
        y: Tensor,
        adapters: Sequence[AdapterRun],
        /,
    ) -> None: ...
    def prepare(
        self, context: Context, max_rows: int, dtype: str, output_dtype: str, /
    ) -> None: ...
    def explain(self, context: Context, rows: int, dtype: str, /) -> KernelChoice: ...

class AdapterPart:
    def __init__(
        self, a: Tensor, b: Tensor, scale: float, magnitudes: Tensor | None, first_output: int
    ) -> None: ...

class Adapter:
    def __init__(self, layer: Linear, parts: Sequence[AdapterPart], /) -> None: ...
    def prepare(
        self, context: Context, max_rows: int, dtype: str, output_dtype: str, /
    ) -> None: ...

class AdapterRun:
    def __init__(self, rows: int, adapter: Adapter | None) -> None: ...

# The KV cache and batches

class CacheLayer:
    key_value_heads: int
    key_size: int
    value_size: int | None
    latent: bool
    codes: str | None
    key_scales: list[float]
    value_scales: list[float]
    window: int | None
    sink_tokens: int

class CacheOptions:
    tokens: int
    sequences: int
    page_tokens: int
    contiguous: bool
    batch_tokens: int
    rewind_tokens: int

class KvCache:
    device: Device
    dtype: str
    layers: list[CacheLayer]
    sequences: int
    bytes: int
    def __init__(
        self, device: Device, dtype: str, layers: Sequence[CacheLayer], options: CacheOptions, /
    ) -> None: ...
    def pages(self, layer: int, /) -> int: ...
    def length(self, sequence: int, /) -> int: ...
    def truncate(self, sequence: int, length: int, /) -> None: ...
    def keep_path(
        self, context: Context, sequence: int, length: int, path: Sequence[int], /
    ) -> None: ...
    def fork(self, source: int, destination: int, /) -> None: ...
    def reorder(self, parents: Sequence[int], /) -> None: ...

class BatchSequence:
    index: int
    tokens: int
    planned_length: int
    prefix_length: int
    cached: int
    positions: Any
    key_mask: Any
    mask: Any
    packed_mask: Any
    parents: Any
    vision: Any
    pages: Any

class AttentionBatch:
    device: Device
    sequences: int
    tokens: int
    rows: int
    @staticmethod
    def appending(
        context: Context,
        cache: KvCache,
        sequences: Sequence[BatchSequence],
        padded_tokens: int | None,
        /,
    ) -> AttentionBatch: ...
    @staticmethod
    def reading(
        context: Context,
        cache: KvCache,
        sequences: Sequence[BatchSequence],
        padded_tokens: int | None,
        /,
    ) -> AttentionBatch: ...
    @staticmethod
    def uncached(
        context: Context, sequences: Sequence[BatchSequence], padded_tokens: int | None, /
    ) -> AttentionBatch: ...

# The options of attention

class LinearScaling:
    def __init__(self, factor: float, /) -> None: ...

class DynamicScaling:
    def __init__(self, factor: float, original_context: int, /) -> None: ...

class Llama3Scaling:
    def __init__(self, factor: float, low: float, high: float, context: int, /) -> None: ...

class YarnScaling:
    def __init__(
        self, factor: float, low: float, high: float, context: int, whole_pairs: bool, /
    ) -> None: ...
    def gain(self, strength: float, /) -> float: ...

class LongRopeScaling:
    def __init__(
        self, short: Sequence[float], long: Sequence[float], context: int, factor: float, /
    ) -> None: ...

class Pairing(enum.Enum):
    halves = 0
    adjacent = 1
    two_dimensional = 2

class RopeSections:
    def __init__(self, pairs: Sequence[int], interleaved: bool, /) -> None: ...

class Rope:
    width: int
    base: float
    scaling: LinearScaling | DynamicScaling | Llama3Scaling | YarnScaling | LongRopeScaling
    amplitude: float | None
    pairing: Pairing
    first_channel: int
    sections: RopeSections | None

class NormSpan(enum.Enum):
    head = 0
    distinct_heads = 1
    all_heads = 2

class HeadNorm:
    def __init__(self, kind: NormKind, epsilon: float, span: NormSpan, /) -> None: ...

class NormTensors:
    weight: Tensor | None
    bias: Tensor | None

class QueryKeyNorm:
    def __init__(self, norm: HeadNorm, query: NormTensors, key: NormTensors, /) -> None: ...

class AlibiBias:
    def __init__(self, slopes: Tensor, /) -> None: ...

class RelativeBuckets:
    def __init__(self, count: int, max_distance: int, two_sided: bool, /) -> None: ...

class RelativeBias:
    def __init__(self, weights: Tensor, buckets: RelativeBuckets, /) -> None: ...

class PairBias:
    def __init__(self, table: Tensor, /) -> None: ...

class ScoreOptions:
    scale: float | None
    logn_length: int | None
    softcap: float | None
    bias: AlibiBias | RelativeBias | PairBias | None
    sinks: Tensor | None

class MaskExtent(enum.Enum):
    causal = 0
    prefix = 1
    all = 2
    cross = 3

class Window:
    def __init__(self, keys: int, sink_tokens: int, shifts_positions: bool, /) -> None: ...

class BlockSparsity:
    def __init__(self, block_tokens: int, local: int, stride: int, head_step: int, /) -> None: ...

class MaskOptions:
    extent: MaskExtent
    window: Window | None
    sparsity: BlockSparsity | None

class Heads:
    query: int
    key_value: int
    size: int
    @property
    def value_size(self) -> int: ...
    def __init__(self, query: int, key_value: int, size: int, values: int | None, /) -> None: ...

class AttentionOptions:
    latent: bool
    clip: float | None
    norm: QueryKeyNorm | None
    rope: Rope | None
    score: ScoreOptions
    mask: MaskOptions
    math: Math
    def __init__(self, heads: Heads, /) -> None: ...

class MaskSubject:
    def __init__(self, tokens: int, cached: int, prefix_length: int, head: int, /) -> None: ...

def rope_tables(rope: Rope, positions: Any, length: int | None, /) -> tuple[Tensor, Tensor]: ...
def alibi_slopes(heads: int, max_exponent: float, /) -> list[float]: ...
def buckets_by_distance(buckets: RelativeBuckets, /) -> list[int]: ...
def build_mask(mask: MaskOptions, subject: MaskSubject, /) -> Tensor: ...
def pack_mask(mask: Tensor, /) -> Tensor: ...

# Attention

class AttentionStep:
    def __init__(self, batch: AttentionBatch, layer: int, /) -> None: ...

class AttentionLimits:
    dtype: str
    rows: int
    sequences: int
    keys: int
    cache: KvCache | None
    layer: int
    padded_rows: bool
    key_masks: bool
    masks: bool
    trees: bool
    log_sums: bool

class AttentionInputs:
    def __init__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, /) -> None: ...

class Attention:
    device: Device
    def __init__(self, options: AttentionOptions, device: Device, /) -> None: ...
    def cache_layer(self) -> CacheLayer: ...
    def forward(
        self,
        context: Context,
        step: AttentionStep,
        inputs: AttentionInputs,
        output: Tensor,
        log_sums: Tensor | None,
        /,
    ) -> None: ...
    def forward_quantized(
        self,
        context: Context,
        step: AttentionStep,
        inputs: AttentionInputs,
        output: QuantizedTensor,
        options: QuantizeOptions,
        /,
    ) -> None: ...
    def store(
        self, context: Context, step: AttentionStep, keys: Tensor, values: Tensor | None, /
    ) -> None: ...
    def prepare(self, context: Context, limits: AttentionLimits, /) -> None: ...

class AttentionProjections:
    def __init__(self, inputs: Sequence[Linear], output: Linear, /) -> None: ...

class InnerNorm:
    def __init__(self, kind: NormKind, epsilon: float, tensors: NormTensors, /) -> None: ...

class AttentionWeights:
    inner_norm: InnerNorm | None
    vision: AttentionProjections | None
    def __init__(self, projections: AttentionProjections, /) -> None: ...

class AdaptedRows:
    def __init__(self, rows: int, adapters: Sequence[Adapter], /) -> None: ...

class Compression:
    def __init__(self, down: Linear, norm: Tensor, /) -> None: ...

class LatentWeights:
    def __init__(
        self,
        query_compression: Compression | None,
        query: Linear,
        key_value_compression: Compression,
        key_value_up: QuantizedWeight,
        output: Linear,
        /,
    ) -> None: ...

class LatentOptions:
    def __init__(
        self,
        heads: int,
        rope: Rope | None,
        epsilon: float,
        score: ScoreOptions,
        mask: MaskOptions,
        dtype: str | None,
        /,
    ) -> None: ...

class LatentAttention:
    def __init__(self, weights: LatentWeights, options: LatentOptions, /) -> None: ...
    @property
    def device(self) -> Device: ...
    def cache_layer(self) -> CacheLayer: ...
    def forward(self, context: Context, step: AttentionStep, x: Tensor, y: Tensor, /) -> None: ...
    def prepare(self, context: Context, limits: AttentionLimits, /) -> None: ...

def split_key_value_up(
    weight: QuantizedWeight, heads: int, key_channels: int, /
) -> tuple[Tensor, Tensor]: ...

class JointRole(enum.Enum):
    both = 0
    queries = 1
    keys_and_values = 2

class InputNorm:
    def __init__(self, groups: int | None, epsilon: float, tensors: NormTensors, /) -> None: ...

class JointStream:
    def __init__(
        self,
        role: JointRole,
        input_norm: InputNorm | None,
        inputs: Sequence[Linear],
        norm: QueryKeyNorm | None,
        output: Linear | None,
        /,
    ) -> None: ...

class JointOptions:
    def __init__(
        self, heads: Heads, scale: float | None, causal: bool, residual: bool, divisor: float, /
    ) -> None: ...

class JointRows:
    def __init__(self, batch: AttentionBatch, x: Tensor, y: Tensor | None, /) -> None: ...

class JointAttention:
    def __init__(
        self, options: JointOptions, sample: JointStream, condition: JointStream | None, /
    ) -> None: ...
    @property
    def device(self) -> Device: ...
    def forward(
        self, context: Context, sample: JointRows, condition: JointRows | None, /
    ) -> None: ...
    def prepare(self, context: Context, limits: AttentionLimits, /) -> None: ...

class _ProjectedAttention:
    def __init__(self, options: AttentionOptions, weights: AttentionWeights, /) -> None: ...
    def attention(self) -> Attention: ...
    def forward(
        self,
        context: Context,
        step: AttentionStep,
        x: Tensor | QuantizedTensor,
        y: Tensor,
        adapters: Sequence[AdaptedRows],
        skip: bool,
        /,
    ) -> None: ...
    def prepare(self, context: Context, limits: AttentionLimits, /) -> None: ...

class SelfAttention(_ProjectedAttention): ...

class CrossAttention(_ProjectedAttention):
    def store(
        self,
        context: Context,
        step: AttentionStep,
        encoded: Tensor | QuantizedTensor,
        adapters: Sequence[AdaptedRows],
        /,
    ) -> None: ...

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
    cache_layers: list[CacheLayer]
    cache_bytes_per_token: int
    checkpoint_cache_codes: str | None
    device_reason: str
    warnings: list[str]
    unused_tensors: list[str]

class LoadOptions:
    device: Device | None
    scheme: Scheme | None
    head_scheme: Scheme | None
    dtype: str | None
    math: Math
    weight_only: bool
    cache_codes: str | None
    adapter: Path | None
    max_context: int | None
    threads: int
    progress: Callable[[int, int], None]

class Model:
    description: ModelDescription
    def logits(self, context: Context, tokens: Sequence[int], /) -> Tensor: ...
    def hidden_states(self, context: Context, tokens: Sequence[int], /) -> Tensor: ...

class DeclaredFormat:
    scheme: Scheme
    traits: list[str]
    modules: list[str]

class QuantizationSummary:
    method: str
    formats: list[DeclaredFormat]
    skipped: list[str]
    kv_cache: str

class CheckpointDescription:
    architecture: str
    quantization: QuantizationSummary | None
    architecture_obstacle: str
    weights_obstacle: str

class PlainOptions:
    dtype: str
    progress: Callable[[int, int], None]

def describe_checkpoint(folder: os.PathLike[str], /) -> CheckpointDescription: ...
def describe_configs(folder: os.PathLike[str], /) -> CheckpointDescription: ...
def check_quantization(folder: os.PathLike[str], /) -> None: ...
def write_plain_tensors(
    source: os.PathLike[str], destination: os.PathLike[str], options: PlainOptions, /
) -> list[str]: ...
def load_model(folder: os.PathLike[str], options: LoadOptions, /) -> Model: ...
def describe_model(folder: os.PathLike[str], options: LoadOptions, /) -> ModelDescription: ...
def random_model_names() -> list[str]: ...
def make_random_model(name: str, options: LoadOptions, /) -> Model: ...
def describe_random_model(name: str, options: LoadOptions, /) -> ModelDescription: ...

class Deviation:
    error: float
    tolerance: float
    is_excessive: bool

class LayerCheck:
    name: str
    median: Deviation
    worst: Deviation
    worst_token: int
    reference_is_finite: bool
    diverges: bool

def verify_model(
    model: Model, folder: os.PathLike[str], options: LoadOptions, tokens: int, /
) -> list[LayerCheck]: ...

class GenerationOptions:
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop_tokens: list[int]
    ignore_model_stop_tokens: bool
    beams: int
    length_penalty: float
    draft: Model | None
    draft_tokens: int

def check_generation_options(options: GenerationOptions, /) -> None: ...
def check_generation(
    model: ModelDescription, prompts: Sequence[Sequence[int]], options: GenerationOptions, /
) -> None: ...

class FinishReason(enum.Enum):
    stop_token = 0
    max_tokens = 1
    context_full = 2

class DraftCounts:
    proposed: int
    accepted: int

class Generator:
    def __init__(
        self,
        model: Model,
        context: Context,
        prompts: Sequence[Sequence[int]],
        options: GenerationOptions,
        /,
    ) -> None: ...
    def next(self, prompt: int, /) -> int | None: ...
    def poll(self, prompt: int, /) -> bool: ...
    def finish_reason(self, prompt: int, /) -> FinishReason | None: ...
    def draft_counts(self, prompt: int, /) -> DraftCounts: ...

# Benchmarks

class LinearCase:
    scheme: Scheme
    out_features: int
    in_features: int
    rows: list[int]
    dtype: str
    math: Math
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

class AttentionCase:
    sequences: int
    new_tokens: int
    keys: int
    ragged: bool
    heads: Heads
    dtype: str
    codes: str | None
    latent: bool
    math: Math
    kernel: str
    @property
    def operand_bytes(self) -> int: ...

def time_attention(context: Context, case: AttentionCase, /) -> float: ...
def prepare_linear(context: Context, cases: Sequence[LinearCase], /) -> None: ...
def time_linear(context: Context, case: LinearCase, /) -> LinearResult: ...
def time_norm(context: Context, rows: int, columns: int, dtype: str, /) -> float: ...
def read_seconds(context: Context, size: int, /) -> float: ...
def cold_copies(size: int, /) -> int: ...
