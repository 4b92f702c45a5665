#pragma once

#include "ops/backend.h"

namespace narrowgauge::cuda {

[[nodiscard]] const WeightLayout& weight_layout();

[[nodiscard]] KernelList<Prologue> prologue_kernels();
[[nodiscard]] KernelList<Matmul> matmul_kernels();
[[nodiscard]] KernelList<CacheAppend> cache_append_kernels();
[[nodiscard]] KernelList<Attend> attention_kernels();
[[nodiscard]] KernelList<Embedding> embedding_kernels();
[[nodiscard]] KernelList<Sampling> sampling_kernels();
[[nodiscard]] KernelList<BlockQuantize> block_quantize_kernels();
[[nodiscard]] KernelList<BlockDequantize> block_dequantize_kernels();
[[nodiscard]] KernelList<GroupNorm> group_norm_kernels();
[[nodiscard]] KernelList<CacheMove> cache_move_kernels();

}  // namespace narrowgauge::cuda
