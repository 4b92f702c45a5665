import enum
import os
import pathlib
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
def free_bytes(device: Device, /) -> int: ...
def cuda_device_count() -> int: ...
def set_nvrtc_folder(folder: os.PathLike[str], /) -> None: ...
def nvrtc_version() -> str: ...
def nvrtc_path() -> Path: ...
def cache_status() -> CacheStatus: ...

# Groups of ranks

class Collectives:
    def __init__(self, exchanges: object, rank: int, ranks: int, /) -> None: ...

class Parallel:
    def __init__(
        self, tensor: Collectives | None, expert: Collectives | None, context: Collectives | None
    ) -> None: ...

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
        self,
        weight: QuantizedWeight,
        device: Device,
        bias: Tensor | None,
        math: Math,
        input_ranks: Collectives | None = None,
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

# Mixtures of experts

class RouterScore(enum.Enum):
    softmax = 0
    sigmoid = 1
    sparse_mixer = 2

class GroupRank(enum.Enum):
    best = 0
    best_two = 1

class Routing:
    top_k: int
    score: RouterScore
    groups: int
    kept_groups: int
    group_rank: GroupRank
    renormalize: bool
    factor: float
    mixer_epsilon: float

class RoutingSizes:
    def __init__(self, top_k: int, groups: int, kept_groups: int, factor: float, /) -> None: ...

def routing_named(name: str, sizes: RoutingSizes, /) -> Routing: ...

class MoeRouter:
    routing: Routing
    bias: Tensor | None
    selection_bias: Tensor | None
    def __init__(self, weight: QuantizedWeight, routing: Routing, /) -> None: ...

class ClampedGate:
    def __init__(self, limit: float, alpha: float, /) -> None: ...

class MoeExperts:
    gate: list[QuantizedWeight]
    up: list[QuantizedWeight]
    down: list[QuantizedWeight]
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Activation | None
    clamped_gate: ClampedGate | None

class MoeOptions:
    router: MoeRouter | None
    shared: MoeExperts | None
    shared_gate: Tensor | None
    math: Math
    parallel: Parallel

class MoeRoutes:
    def __init__(self, ids: Tensor, weights: Tensor, /) -> None: ...

class MoeKernels:
    up: KernelChoice
    down: KernelChoice

class Moe:
    experts: int
    hidden_size: int
    def __init__(self, experts: MoeExperts, device: Device, options: MoeOptions, /) -> None: ...
    def forward(
        self,
        context: Context,
        x: Tensor,
        y: Tensor,
        given: MoeRoutes | None,
        chosen: MoeRoutes | None,
        adapters: Sequence[MoeAdapterRun],
        /,
    ) -> None: ...
    def prepare(
        self, context: Context, max_tokens: int, dtype: str, given_slots: int | None, /
    ) -> None: ...
    def explain(
        self, context: Context, tokens: int, dtype: str, given_slots: int | None, /
    ) -> MoeKernels: ...

class MoeAdapterPart:
    def __init__(self, a: Tensor, b: Tensor, scale: float, /) -> None: ...

class MoeAdapterParts:
    gate: MoeAdapterPart | None
    up: MoeAdapterPart | None
    down: MoeAdapterPart | None
    router: MoeAdapterPart | None

class MoeAdapter:
    def __init__(self, layer: Moe, parts: MoeAdapterParts, /) -> None: ...
    def prepare(
        self, context: Context, max_tokens: int, dtype: str, given_slots: int | None, /
    ) -> None: ...

class MoeAdapterRun:
    def __init__(self, rows: int, adapter: MoeAdapter | None) -> None: ...

# Layers inside a framework

class HostedAllocator:
    def __init__(self, make: Callable[[int], object], /) -> None: ...

class ExpertProduct(enum.Enum):
    gate = 0
    up = 1
    down = 2

class ExpertUnpacker:
    def __init__(self, given: MoeExperts, /) -> None: ...
    def unpack(
        self, layer: Moe, shared: bool, product: ExpertProduct, expert: int, /
    ) -> QuantizedWeight: ...

class BiasKind(enum.Enum):
    by_distance = 2
    by_pair = 3

class AttendCall:
    def __init__(self, dtype: str, sequences: int, queries: int, keys: int, /) -> None: ...
    def set_heads(self, query: int, key_value: int, size: int, value_size: int, /) -> None: ...
    def set_rows(
        self, queries: int, output: int, query_stride: int, output_stride: int, /
    ) -> None: ...
    def set_pages(self, keys: int, values: int, page_tokens: int, /) -> None: ...
    def set_score(self, scale: float, softcap: float | None, sinks: int, /) -> None: ...
    def set_causal(self, window: int | None, /) -> None: ...
    def share_pages(self) -> None: ...
    def set_bias(self, kind: BiasKind, table: int, /) -> None: ...
    def set_bits(self, bits: int, for_each_query: bool, /) -> None: ...
    @property
    def cached_keys(self) -> int: ...
    @property
    def cached_step(self) -> int: ...
    @property
    def pages(self) -> int: ...
    def set_tables(
        self, first_token: int, cached: int, sequence_of: int, page_table: int, /
    ) -> None: ...
    def run(self, context: Context, /) -> None: ...

class Workspace:
    def __init__(
        self, context: Context, exchange_api: object, empty: Callable[..., object], /
    ) -> None: ...
    def borrow(self, stream: int, allocator: HostedAllocator, /) -> None: ...
    def __enter__(self) -> Context: ...
    def __exit__(self, *error: object) -> None: ...

class Workspaces:
    def __init__(
        self, find: Callable[..., Workspace], settings: Sequence[Callable[[], int]], /
    ) -> None: ...
    def current(self) -> Any: ...

class PlainCalls:
    def __init__(
        self,
        tensor_type: type,
        records_gradients: Callable[[], bool],
        modes: Sequence[Callable[[], int]],
        /,
    ) -> None: ...
    def takes(self, x: object, /) -> bool: ...
    def is_plain(self, x: object, /) -> bool: ...

class HostedLinear:
    def __init__(
        self,
        layer: Linear,
        workspaces: Workspaces,
        calls: PlainCalls,
        dense_copy: Callable[[Any], Any],
        /,
    ) -> None: ...
    def run(self, x: object, /) -> Any: ...
    def run_if_plain(self, x: object, /) -> Any: ...

def pack_linear(
    weight: QuantizedWeight,
    device: Device,
    bias: Tensor | None,
    math: Math,
    allocator: HostedAllocator,
    /,
) -> Linear: ...
def pack_moe(
    experts: MoeExperts, device: Device, options: MoeOptions, allocator: HostedAllocator, /
) -> Moe: ...
def linear_weight(layer: Linear, /) -> QuantizedWeight: ...
def linear_bias(layer: Linear, /) -> Tensor | None: ...
def run_moe(
    layer: Moe,
    context: Context,
    dtype: str,
    tokens: int,
    x: int,
    y: int,
    slots: int | None,
    ids: int,
    weights: int,
    /,
) -> None: ...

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

class AttentionBatchOptions:
    def __init__(self, padded_tokens: int | None, context_ranks: Collectives | None) -> None: ...

class AttentionBatch:
    device: Device
    sequences: int
    tokens: int
    rows: int
    first_row: int
    @staticmethod
    def appending(
        context: Context,
        cache: KvCache,
        sequences: Sequence[BatchSequence],
        options: AttentionBatchOptions,
        /,
    ) -> AttentionBatch: ...
    @staticmethod
    def reading(
        context: Context,
        cache: KvCache,
        sequences: Sequence[BatchSequence],
        options: AttentionBatchOptions,
        /,
    ) -> AttentionBatch: ...
    @staticmethod
    def uncached(
        context: Context, sequences: Sequence[BatchSequence], options: AttentionBatchOptions, /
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
    parallel: Parallel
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
    heads: Heads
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
        parallel: Parallel,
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
        self,
        heads: Heads,
        scale: float | None,
        causal: bool,
        residual: bool,
        divisor: float,
        parallel: Parallel,
        /,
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

class WeightAndBias:
    weight: QuantizedWeight
    bias: Tensor | None
    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, /) -> None: ...

def shard_attention_inputs(
    options: AttentionOptions, inputs: Sequence[WeightAndBias], /
) -> list[WeightAndBias]: ...
def shard_attention_output(
    options: AttentionOptions, output: QuantizedWeight, /
) -> QuantizedWeight: ...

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
    experts: int
    experts_per_token: int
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
    parallel: Parallel
    progress: Callable[[int, int], None]

class Model:
    description: ModelDescription
    def first_ranks_number(self, own: int, /) -> int: ...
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

class TensorOutline:
    suffix: str
    type: str
    shape: list[int]
    channel_axis: int | None

class ModuleOutline:
    name: str
    out_features: int
    in_features: int
    tensors: list[TensorOutline]
    warnings: list[str]

class WeightShare:
    def __init__(self, rows: Sequence[int], first_input: int, inputs: int, /) -> None: ...

class RelayedCheckpoint:
    def __init__(self, folder: os.PathLike[str], /) -> None: ...
    def summary(self) -> QuantizationSummary: ...
    def quantized_modules(self) -> set[str]: ...
    def float_modules(self) -> list[str]: ...
    def outline(self, module: str, weight_only: bool, /) -> ModuleOutline: ...
    def read(
        self, module: str, tensors: dict[str, Tensor], share: WeightShare, weight_only: bool, /
    ) -> QuantizedWeight: ...

def join_neighbours(parts: Sequence[QuantizedWeight], /) -> list[QuantizedWeight]: ...

class CheckpointDescription:
    architecture: str
    quantization: QuantizationSummary | None
    architecture_obstacle: str
    weights_obstacle: str

class Method(enum.Enum):
    rtn = 0
    gptq = 1
    awq = 2
    smoothquant = 3

class SchemeOverride:
    def __init__(self, pattern: str, scheme: Scheme, /) -> None: ...

class Recipe:
    scheme: Scheme
    head_scheme: Scheme
    overrides: list[SchemeOverride]
    method: Method
    clip: bool
    act_order: bool
    smoothing_strength: float
    static_activations: bool
    cache_codes: str | None

class OutputOptions:
    folder: pathlib.Path
    force: bool
    resume: bool

class OwnText:
    samples: int
    length: int
    start: list[int]

class QuantizerOptions:
    recipe: Recipe
    output: OutputOptions
    own_text: OwnText
    samples: list[list[int]]
    device: Device | None
    dtype: str | None
    threads: int

class QuantizerReport:
    device: Device
    dtype: str
    layout: str
    schemes: dict[str, int]
    samples: int
    tokens: int
    parts: int
    resumed_parts: int
    unreached_experts: list[str]
    warnings: list[str]

class ModelQuantizer:
    def __init__(self, folder: os.PathLike[str], options: QuantizerOptions, /) -> None: ...
    @property
    def report(self) -> QuantizerReport: ...
    def write_text(self, progress: Callable[[int, int], None], /) -> None: ...
    def run(self, progress: Callable[[int, int], None], /) -> None: ...

class PlainOptions:
    dtype: str
    force: bool
    progress: Callable[[int, int], None]

def describe_checkpoint(folder: os.PathLike[str], /) -> CheckpointDescription: ...
def describe_configs(folder: os.PathLike[str], /) -> CheckpointDescription: ...
def check_quantization(folder: os.PathLike[str], /) -> None: ...
def write_plain_checkpoint(
    source: os.PathLike[str], output: os.PathLike[str], options: PlainOptions, /
) -> list[str]: ...

class StoredTensor:
    name: str
    type_name: str
    shape: list[int]
    def copy_to(self, target: Any, /) -> None: ...

class StoredWeight:
    shape: tuple[int, int]
    is_quantized: bool
    limits_scales: bool
    def read(self) -> QuantizedWeight: ...
    def values(self) -> Tensor: ...

class QuantizedModule:
    float_name: str
    weights: list[StoredWeight]
    is_stack: bool
    is_transposed_stack: bool

class Inventory:
    modules: list[QuantizedModule]
    others: list[StoredTensor]
    warnings: set[str]

class OpenCheckpoint:
    inventory: Inventory
    def __init__(self, folder: os.PathLike[str], weight_only: bool, /) -> None: ...
    def float_weight(self, module: str, /) -> StoredWeight: ...

class ModuleEncoder:
    settings: str
    warnings: list[str]
    def __init__(
        self,
        model_type: str,
        dtype: str,
        quantized: Sequence[tuple[str, QuantizedWeight]],
        floats: Sequence[str],
        /,
    ) -> None: ...
    def encode(self, weight: QuantizedWeight, /) -> dict[str, Tensor]: ...

class StorableScheme:
    @property
    def scheme(self) -> Scheme: ...
    @property
    def warning(self) -> str | None: ...

def storable_scheme(wanted: Scheme, inputs: set[int], model_type: str, /) -> StorableScheme: ...
def select_rows(weight: QuantizedWeight, rows: Sequence[int], /) -> QuantizedWeight: ...
def load_model(folder: os.PathLike[str], options: LoadOptions, /) -> Model: ...
def describe_model(folder: os.PathLike[str], options: LoadOptions, /) -> ModelDescription: ...
def random_model_names() -> list[str]: ...
def make_random_model(name: str, options: LoadOptions, /) -> Model: ...
def describe_random_model(name: str, options: LoadOptions, /) -> ModelDescription: ...

class Subject:
    def __init__(self, folder: os.PathLike[str], options: LoadOptions, /) -> None: ...

class Agreement:
    reference_perplexity: float
    divergence: float
    divergence_p99: float
    top1: float

class LayerError:
    name: str
    own: float
    accumulated: float

class Quality:
    tokens: int
    perplexity: float
    agreement: Agreement | None
    layers: list[LayerError]

class EvaluationOptions:
    by_layer: bool
    state_bytes: int
    progress: Callable[[int, int], None]

class Evaluation:
    def __init__(self, models: Sequence[Subject], reference: Subject | None) -> None: ...
    def descriptions(self) -> list[ModelDescription]: ...
    def run(
        self, sequences: Sequence[Sequence[int]], options: EvaluationOptions, /
    ) -> list[Quality]: ...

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

class MoeCase:
    scheme: Scheme
    experts: int
    top_k: int
    hidden_size: int
    inner_size: int
    tokens: list[int]
    dtype: str
    math: Math
    def experts_in_use(self, tokens: int, /) -> float: ...
    def cold_layers(self, tokens: int, expert_bytes: int, device: Device, /) -> int: ...

class MoeTiming:
    tokens: int
    seconds: float
    read_seconds: float
    up_kernel: str
    down_kernel: str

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
def prepare_moe(context: Context, cases: Sequence[MoeCase], /) -> None: ...
def time_moe(context: Context, case: MoeCase, /) -> list[MoeTiming]: ...
def time_norm(context: Context, rows: int, columns: int, dtype: str, /) -> float: ...
def read_seconds(context: Context, size: int, /) -> float: ...
def cold_copies(size: int, device: Device, /) -> int: ...
