#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "formats/numbers.h"
#include "ops/backend.h"

// The loops that define each operation. They sum in double and are written to be read, not timed.
namespace narrowgauge::reference {

void compute(const Prologue::Problem& problem, const Prologue::Operands& operands, int threads);
void compute(const Matmul::Problem& problem, const Matmul::Operands& operands, int threads);
void compute(const CacheAppend::Problem& problem, const CacheAppend::Operands& operands,
             int threads);
void compute(const Attend::Problem& problem, const Attend::Operands& operands, int threads);
void compute(const Embedding::Problem& problem, const Embedding::Operands& operands, int threads);
void compute(const Sampling::Problem& problem, const Sampling::Operands& operands, int threads);
void compute(const BlockQuantize::Problem& problem, const BlockQuantize::Operands& operands,
             int threads);
void compute(const BlockView& view, const BlockDequantize::Operands& operands, int threads);
void compute(const GroupNorm::Problem& problem, const GroupNorm::Operands& operands, int threads);
void compute(const CacheMove::Problem& problem, const CacheMove::Operands& operands, int threads);
void compute(const Route::Problem& problem, const Route::Operands& operands, int threads);
void compute(const NarrowRoutes::Problem& problem, const NarrowRoutes::Operands& operands,
             int threads);
void compute(const Combine::Problem& problem, const Combine::Operands& operands, int threads);
void compute(const MeasureColumns::Problem& problem, const MeasureColumns::Operands& operands,
             int threads);
void compute(const AddProducts::Problem& problem, const AddProducts::Operands& operands,
             int threads);
void compute(const GatherSymmetric::Problem& problem, const GatherSymmetric::Operands& operands,
             int threads);
void compute(const FactorRows::Problem& problem, const FactorRows::Operands& operands, int threads);
void compute(const ScoreRounding::Problem& problem, const ScoreRounding::Operands& operands,
             int threads);
void compute(const RoundInputs::Problem& problem, const RoundInputs::Operands& operands,
             int threads);

[[nodiscard]] double activate(Activation activation, double x);

[[nodiscard]] double apply_gate(Activation activation, const std::optional<ClampedGate>& clamped,
                                double gate, double linear);

[[nodiscard]] inline double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

[[nodiscard]] inline double soft_capped(double x, double cap) {
  return cap * std::tanh(x / cap);
}

[[nodiscard]] inline std::byte* bytes(void* array) {
  return static_cast<std::byte*>(array);
}

[[nodiscard]] inline std::vector<float> read(const std::byte* array, DType type,
                                             std::int64_t count) {
  std::vector<float> values(count);
  load_numbers(array, type, values);
  return values;
}

template <class First, class Second>
[[nodiscard]] double dot(const First& a, const Second& b) {
  double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
  for (std::size_t i = 0; i < a.size(); ++i) {
    sum += static_cast<double>(a[i]) * b[i];
  }
  return sum;
}

}  // namespace narrowgauge::reference
