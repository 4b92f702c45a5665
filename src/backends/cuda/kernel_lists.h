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
[[nodiscard]] KernelList<Route> route_kernels();
[[nodiscard]] KernelList<NarrowRoutes> narrow_routes_kernels();
[[nodiscard]] KernelList<Combine> combine_kernels();
[[nodiscard]] KernelList<MeasureColumns> measure_columns_kernels();
[[nodiscard]] KernelList<AddProducts> add_products_kernels();
[[nodiscard]] KernelList<GatherSymmetric> gather_symmetric_kernels();
[[nodiscard]] KernelList<FactorRows> factor_rows_kernels();
[[nodiscard]] KernelList<ScoreRounding> score_rounding_kernels();
[[nodiscard]] KernelList<RoundInputs> round_inputs_kernels();

}  // namespace narrowgauge::cuda
