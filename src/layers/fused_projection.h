#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "layers/adapted_projection.h"

namespace narrowgauge {

/// Modules that read one input and write side by side: q, k and v, or gate and up. They are one
/// product, unless their formats keep them apart; a caller need not know which.
class FusedProjection {
 public:
  /// With `gate`, the parts are the gate and up, and the output is gate(first) x second.
  explicit FusedProjection(std::vector<AdaptedProjection> parts,
                           std::optional<Activation> gate = {});

  [[nodiscard]] Device device() const { return parts_.front().base().device(); }
  [[nodiscard]] std::int64_t input_columns() const { return parts_.front().base().spec().k; }
  [[nodiscard]] std::int64_t output_columns() const { return gate_ ? width_ / 2 : width_; }

  /// An equal projection in memory of its own.
  [[nodiscard]] FusedProjection clone() const;

  /// It adds no residual.
  void forward(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// Adds a call of exactly this shape.
  void prepare(Preparation& preparation, const CallShape& shape) const;

 private:
  void write_parts(Context& context, const CallShape& shape, CallOperands operands) const;
  [[nodiscard]] Prologue::Problem gating(const CallShape& shape) const;

  std::vector<AdaptedProjection> parts_;
  std::optional<Activation> gate_;
  /// The columns that the parts write, together.
  std::int64_t width_ = 0;
};

}  // namespace narrowgauge
