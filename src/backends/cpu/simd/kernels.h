#pragma once

#include "backends/cpu/product_kernel.h"
#include "backends/cpu/simd/vectors.h"
#include "ops/backend.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

[[nodiscard]] const Kernel<Prologue>& prologue();
[[nodiscard]] const Kernel<Matmul>& matmul_int8_blocks();
[[nodiscard]] const Kernel<Matmul>& matmul_few_rows();
[[nodiscard]] const Kernel<Matmul>& matmul_many_rows();
[[nodiscard]] const Kernel<CacheAppend>& cache_append();
[[nodiscard]] const Kernel<Attend>& attention_decode();
[[nodiscard]] const Kernel<Attend>& attention_prefill();
[[nodiscard]] const Kernel<Embedding>& embedding();
[[nodiscard]] const Kernel<Sampling>& sampling();
[[nodiscard]] const Kernel<BlockQuantize>& block_quantize();
[[nodiscard]] const Kernel<BlockDequantize>& block_dequantize();
[[nodiscard]] const Kernel<GroupNorm>& group_norm();
[[nodiscard]] const Kernel<CacheMove>& cache_move();
[[nodiscard]] const Kernel<Route>& route();
[[nodiscard]] const Kernel<NarrowRoutes>& narrow_routes();
[[nodiscard]] const Kernel<Combine>& combine();
[[nodiscard]] const Kernel<MeasureColumns>& measure_columns();
[[nodiscard]] const Kernel<AddProducts>& add_products();
[[nodiscard]] const Kernel<GatherSymmetric>& gather_symmetric();
[[nodiscard]] const Kernel<ScoreRounding>& score_rounding();
[[nodiscard]] const Kernel<RoundInputs>& round_inputs();

/// Fusing would gain nothing here: a single row takes its prologue without waking a thread, and
/// beside a product with many the extra pass is lost.
[[nodiscard]] inline Refusal refuse_prologue(const Matmul::Problem& problem) {
  if (problem.has_prologue()) {
    return "does not fuse the prologue";
  }
  return std::nullopt;
}

/// For the loops that decode in registers.
[[nodiscard]] inline Refusal refuse_to_stream(const Matmul::Problem& problem) {
  const WeightSpec& weight = problem.weight;
  if (weight.element != DType::e2m1 && Panels(weight).block_columns != kBlockColumns) {
    return "takes groups of 16 only in e2m1";
  }
  return refuse_prologue(problem);
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
