#pragma once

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

/// Fusing would gain nothing here: a single row takes its prologue without waking a thread, and
/// beside a product with many the extra pass is lost.
[[nodiscard]] inline Refusal refuse_prologue(const Matmul::Problem& problem) {
  if (problem.has_prologue()) {
    return "does not fuse the prologue";
  }
  return std::nullopt;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
