#pragma once

#include <cstdint>
#include <vector>

#include "model/plan.h"

namespace narrowgauge {

/// A model's products, as they run.
struct ProductCensus {
  /// Those that have the same place in their blocks and the same format are counted together.
  std::vector<ProjectionDescription> projections;
  /// Of the experts that a token passes by, if all are chosen equally often.
  std::int64_t idle_bytes = 0;
};

[[nodiscard]] ProductCensus count_products(const DecoderPlan& plan);

}  // namespace narrowgauge
