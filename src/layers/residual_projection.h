#pragma once

#include <cstdint>
#include <optional>

#include "layers/activations.h"

namespace narrowgauge {

/// The end of an attention layer or an MLP: hidden += norm(projection(input)). The sum is part of
/// the norm's pass if there is one, and otherwise of the product.
class ResidualProjection {
 public:
  /// `norm` has no bias.
  explicit ResidualProjection(Projection projection, const std::optional<NormWeights>& norm = {});

  [[nodiscard]] std::int64_t input_columns() const { return projection_.spec().k; }
  [[nodiscard]] std::int64_t output_columns() const { return projection_.spec().n; }

  /// An equal projection whose weight is in memory of its own.
  [[nodiscard]] ResidualProjection clone() const;

  /// `input` has the rows and the type of `hidden`.
  void forward(Context& context, const Matrix& input, const Activations& hidden) const;

  /// Adds a call of exactly so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

 private:
  [[nodiscard]] Prologue::Problem norm_problem(const Norm& norm, std::int64_t rows,
                                               DType dtype) const;

  Projection projection_;
  /// On the device.
  std::optional<NormWeights> norm_;
};

}  // namespace narrowgauge
