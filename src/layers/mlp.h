#pragma once

#include <cstdint>

#include "layers/activations.h"
#include "layers/fused_projection.h"
#include "layers/observer.h"
#include "layers/residual_projection.h"

namespace narrowgauge {

/// hidden += down(up(hidden)), in two products. `up` carries the norm, and the activation or
/// gating.
class Mlp {
 public:
  Mlp(FusedProjection up, ResidualProjection down);

  /// An equal layer in memory of its own.
  [[nodiscard]] Mlp clone() const { return {up_.clone(), down_.clone()}; }

  void forward(Context& context, const Activations& hidden) const;

  /// Stops before the last product, and so leaves `hidden` as it is.
  void observe(Context& context, const Activations& hidden, const Observer& observer) const;

  /// Adds a call of exactly so many rows.
  void prepare(Preparation& preparation, std::int64_t rows, DType dtype) const;

 private:
  /// The input of `down_`, in scratch.
  [[nodiscard]] Matrix expand(Context& context, const Activations& hidden) const;

  FusedProjection up_;
  ResidualProjection down_;
};

}  // namespace narrowgauge
