#pragma once

#include <optional>

#include "layers/low_rank_update.h"

namespace narrowgauge {

/// A projection, and the adapter that all its calls have, if there is one.
class AdaptedProjection {
 public:
  explicit AdaptedProjection(Projection base, std::optional<LowRankUpdate> update = {});

  [[nodiscard]] const Projection& base() const { return base_; }

  /// Whether `forward` may be given one.
  [[nodiscard]] bool takes_residual() const { return !update_ || !update_->scales_output(); }

  /// An equal projection whose base is in memory of its own.
  [[nodiscard]] AdaptedProjection clone() const;

  void forward(Context& context, const CallShape& shape, const CallOperands& operands) const;

  /// Adds a call of exactly this shape, on an aligned input.
  void prepare(Preparation& preparation, const CallShape& shape) const;

 private:
  Projection base_;
  std::optional<LowRankUpdate> update_;
};

}  // namespace narrowgauge
