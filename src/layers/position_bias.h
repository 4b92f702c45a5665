#pragma once

#include <span>
#include <vector>

#include "narrowgauge/attention_tables.h"

namespace narrowgauge {

/// For `Score::Bias::by_distance` with a reach of `max_distance`. `weights` is `[buckets, heads]`,
/// as T5 stores it.
[[nodiscard]] std::vector<float> bias_by_distance(const RelativeBuckets& buckets,
                                                  std::span<const float> weights);

}  // namespace narrowgauge
