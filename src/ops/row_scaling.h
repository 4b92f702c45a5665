#pragma once

#include <algorithm>

#include "formats/numbers.h"

namespace narrowgauge {

/// How `Prologue` quantizes a row, for the back ends that run on the host.
struct RowScaling {
  float scale = 1;
  float multiplier = 1;

  /// The least that counts as a row's largest magnitude.
  [[nodiscard]] static float floor(DType input) { return round_to(input, 1e-6F); }

  /// In fp32, exactly as the operation states it. `max` and `min` pass on a NaN that comes first.
  [[nodiscard]] static RowScaling of(float largest, DType element) {
    if (element == DType::i8) {
      return {.scale = largest / 127, .multiplier = 127 / largest};
    }
    constexpr float kLargestMultiplier = 229376;
    return {.scale = std::max(largest / 448, 1 / kLargestMultiplier),
            .multiplier = std::min(448 / largest, kLargestMultiplier)};
  }
};

}  // namespace narrowgauge
