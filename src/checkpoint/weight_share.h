#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/stored_weight.h"
#include "formats/selection.h"
#include "formats/weight_part.h"

namespace narrowgauge {

/// What one rank holds of a weight, where another engine has made the split.
struct WeightShare {
  /// May hold `kPadding`, for rows of zeros.
  Indices rows;
  Interval inputs;
};

/// A copy, in which no value is rounded again. The inputs may begin within a group of the weight,
/// but not within a block of the activations. A scale that would be computed for all of those is
/// computed for each token. `name` is for messages.
[[nodiscard]] QuantizedWeight read_share(const StoredWeight& weight, const WeightShare& share,
                                         std::string_view name);

/// Joins each run of neighbours that one product can serve.
[[nodiscard]] std::vector<QuantizedWeight> join_neighbours(std::span<const QuantizedWeight> parts);

}  // namespace narrowgauge
