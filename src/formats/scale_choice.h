#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "narrowgauge/scheme.h"

// Choosing the scale and the zero point of a block of weights, for rounding to nearest.
namespace narrowgauge {

/// The largest magnitudes on each side of zero.
struct Reach {
  float positive = 0;
  float negative = 0;

  [[nodiscard]] float largest() const { return std::max(positive, negative); }

  void include(const Reach& other) {
    positive = std::max(positive, other.positive);
    negative = std::max(negative, other.negative);
  }
};

/// The reach of `values`, which start at `[row, column]` of a weight. Throws unless they are
/// finite.
[[nodiscard]] Reach checked_reach(std::span<const float> values, std::int64_t row,
                                  std::int64_t column);

/// A positive scale rounded to a float type, and never to zero.
[[nodiscard]] float stored_scale(float scale, DType type);

/// Both as they will be stored, so that the codes make up for their rounding.
struct BlockScale {
  float scale = 1;
  float zero = 0;
};

[[nodiscard]] float choose_outer_scale(const Reach& reach, const Quantization& format);
[[nodiscard]] BlockScale choose_block_scale(const Reach& reach, float outer,
                                            const Quantization& format);

}  // namespace narrowgauge
