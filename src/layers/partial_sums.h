#pragma once

#include <cstdint>

#include "layers/activations.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// Rows of a result of which each rank has a term. They stay fp32 until all have been added.
struct PartialSums {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// Of the result and the residual.
  DType dtype = DType::f32;

  [[nodiscard]] std::int64_t row_bytes() const { return aligned_row_bytes(DType::f32, columns); }

  /// `terms`, whose rows are `row_bytes()` apart, become their sums over the ranks.
  void add_up(Context& context, Collectives& ranks, const Matrix& terms) const {
    const Shape padded = {rows, row_bytes() / bytes_of(DType::f32, 1)};
    ranks.all_reduce(Tensor::view(terms.data, DType::f32, padded, {.device = context.device()}),
                     context.impl().stream());
  }

  [[nodiscard]] Combine::Problem rounding() const {
    return {.tokens = rows, .slots = 0, .columns = columns, .input = DType::f32, .output = dtype};
  }

  /// Adds the residual, unless its data is null, and rounds. It may be the output.
  void round(Context& context, const Matrix& sums, const Matrix& residual,
             const Matrix& output) const {
    run<Combine>(context, rounding(),
                 {.rows = {}, .shared = sums, .residual = residual, .output = output});
  }
};

}  // namespace narrowgauge
