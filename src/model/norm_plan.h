#pragma once

#include <optional>

#include "checkpoint/weight_source.h"
#include "layers/projection.h"

namespace narrowgauge {

struct NormPlan {
  Norm norm;
  TensorRequest weight;
  std::optional<TensorRequest> bias = {};
  /// Added to the weight.
  float weight_offset = 0;
};

[[nodiscard]] NormWeights read_norm(const NormPlan& plan, const WeightSource& source);

}  // namespace narrowgauge
