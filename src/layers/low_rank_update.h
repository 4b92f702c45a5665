#pragma once

#include <cstdint>
#include <optional>

#include "layers/adapter_weights.h"

namespace narrowgauge {

/// An adapter on a device: two small products that correct what a projection has written, and for
/// DoRA a pass between them. The projection must have no activation, gating or softcap.
class LowRankUpdate {
 public:
  /// The matrices are kept as `dtype`.
  LowRankUpdate(const Projection& base, const AdapterWeights& weights, DType dtype);

  /// Adds up(down(input)). Both may be stacks of experts.
  LowRankUpdate(Projection down, Projection up);

  /// If so, the output must not yet include a residual.
  [[nodiscard]] bool scales_output() const { return gains_.has_value(); }

  /// Follows the base's call with the same arguments, whose residual it ignores.
  void apply(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// Adds a call of exactly this shape, on an aligned input.
  void prepare(Preparation& preparation, const CallShape& shape) const;

  /// Adds every call of up to `largest.rows.count` rows, aligned or not.
  void prepare_all(Preparation& preparation, const CallShape& largest) const;

 private:
  /// A call's scratch holds the result of `down_`, and then the output times the gains.
  struct Layout {
    std::int64_t reduced_row_bytes = 0;
    std::int64_t scaled_offset = 0;
    std::int64_t scaled_row_bytes = 0;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] Layout layout(const CallShape& shape) const;
  [[nodiscard]] Prologue::Problem scaling(const CallShape& shape) const;

  Projection down_;
  Projection up_;
  /// On the device.
  std::optional<Tensor> gains_;
};

}  // namespace narrowgauge
