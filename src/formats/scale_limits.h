#pragma once

#include <optional>

namespace narrowgauge {

/// What a checkpoint may ask of the scales that are computed for activations.
struct ScaleLimits {
  /// On the magnitude that a token's scale covers. Larger values saturate.
  std::optional<float> upper_bound = {};
  /// Whether the scales of groups are rounded up to powers of two.
  bool power_of_two = false;

  bool operator==(const ScaleLimits&) const = default;
};

}  // namespace narrowgauge
