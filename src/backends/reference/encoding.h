#pragma once

#include <span>

#include "ops/encoding.h"

// The parts of ops/scaling.h that look at values.
namespace narrowgauge::reference {

/// NaN if any value is.
[[nodiscard]] float largest_magnitude(std::span<const float> values);

[[nodiscard]] RowRange range_of(std::span<const float> row);

/// The blocks under one outer scale.
struct BlockScaling {
  Quantization quantization;
  bool power_of_two = false;
  float outer = 1;

  [[nodiscard]] Encoding encoding(std::span<const float> block) const;
};

}  // namespace narrowgauge::reference
