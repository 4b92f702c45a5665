#pragma once

#include <cstdint>
#include <optional>

#include "layers/activations.h"
#include "layers/adapted_projection.h"

namespace narrowgauge {

/// The end of an attention layer or an MLP: hidden += norm(projection(input)). The sum is part of
/// the norm's pass if there is one, and otherwise of the product, unless DoRA must scale that
/// first.
class ResidualProjection {
 public:
  /// `norm` has no bias.
  explicit ResidualProjection(AdaptedProjection projection,
                              const std::optional<NormWeights>& norm = {});

  [[nodiscard]] std::int64_t input_columns() const { return projection_.base().spec().k; }
  [[nodiscard]] std::int64_t output_columns() const { return projection_.base().spec().n; }

  /// An equal projection whose weight is in memory of its own.
  [[nodiscard]] ResidualProjection clone() const;

  /// `input` has the rows and the type of `hidden`.
  void forward(Context& context, const Matrix& input, const Activations& hidden) const;

  /// Adds a call of exactly so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

 private:
  [[nodiscard]] bool adds_in_product() const { return !norm_ && projection_.takes_residual(); }

  // For a sum that is a pass of its own.
  [[nodiscard]] Prologue::Problem sum_problem(std::int64_t rows, DType dtype) const;
  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t rows, DType dtype) const;

  AdaptedProjection projection_;
  /// On the device.
  std::optional<NormWeights> norm_;
};

}  // namespace narrowgauge
