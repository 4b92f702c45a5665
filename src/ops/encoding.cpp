#include "ops/encoding.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/block_scales.h"
#include "formats/numbers.h"

// `std::max` and `std::min` pass on a NaN that comes first.
namespace narrowgauge {
namespace {

constexpr float kLargestMultiplier = 229376;

/// No largest magnitude counts as less.
constexpr float kMagnitudeFloor = 1e-6F;

Encoding spanning_encoding(DType element, float largest) {
  if (element == DType::i8) {
    return {.scale = largest / 127, .multiplier = 127 / largest};
  }
  return {.scale = std::max(largest / 448, 1 / kLargestMultiplier),
          .multiplier = std::min(448 / largest, kLargestMultiplier)};
}

Encoding symmetric_encoding(const Prologue::Problem& problem, float largest) {
  const Quantization& quantization = problem.quantization.value();
  largest = std::max(largest, round_to(problem.input, kMagnitudeFloor));
  if (quantization.element == DType::i8 && quantization.scale_type == DType::f16) {
    largest = std::max(largest, 127 * kSmallestF16);
  }
  return spanning_encoding(quantization.element, largest);
}

Encoding asymmetric_encoding(const RowRange& row) {
  const auto [largest, least, greatest] = row;
  if (!std::isfinite(largest)) {
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    return {.scale = kNan, .divisor = kNan, .zero = 0};
  }
  const float scale = std::max({greatest - least, largest / 16, kMagnitudeFloor}) / 255;
  const float zero = std::nearbyint(-128 - least / scale);
  return {.scale = scale, .divisor = scale, .zero = static_cast<std::int32_t>(zero)};
}

Encoding bounded_encoding(float largest, float bound) {
  const float scale = std::max(std::min(largest, bound) / 448, 1 / kLargestMultiplier);
  return {.scale = scale, .divisor = scale};
}

}  // namespace

float Encoding::operator()(float value) const {
  if (divisor == 0) {
    return 0;
  }
  const float scaled = value * multiplier / divisor;
  return zero ? std::nearbyint(scaled) + static_cast<float>(*zero) : scaled;
}

float given_number(const Given& given, std::int64_t index) {
  return given.pointer != nullptr ? given.pointer[index] : given.value;
}

Encoding static_encoding(Scaling scaling, float given) {
  if (scaling == Scaling::multiplier) {
    return {.scale = 1 / given, .multiplier = given};
  }
  return {.scale = given, .divisor = given};
}

Encoding computed_encoding(DType element, float largest) {
  return spanning_encoding(element, std::max(largest, kMagnitudeFloor));
}

Encoding row_encoding(const Prologue::Problem& problem, const Given& given, const RowRange& row) {
  const Quantization& quantization = problem.quantization.value();
  const bool has_zero = quantization.zero_points != ZeroPoints::none;
  Encoding encoding;
  if (problem.scaling == Scaling::computed) {
    encoding = has_zero ? asymmetric_encoding(row) : symmetric_encoding(problem, row.largest);
  } else if (problem.scaling == Scaling::measured) {
    encoding = symmetric_encoding(problem, given_number(given));
  } else if (problem.scaling == Scaling::bounded) {
    encoding = bounded_encoding(row.largest, given_number(given));
  } else {
    encoding = static_encoding(problem.scaling, given_number(given));
    encoding.zero = has_zero ? std::optional(given.zero_point) : std::nullopt;
  }
  if (quantization.scale_type == DType::f16) {
    encoding.scale = std::min(encoding.scale, kLargestF16);
  }
  return encoding;
}

float outer_scale(const Quantization& quantization, Scaling scaling, const Given& given,
                  float largest) {
  if (!quantization.outer_block) {
    return 1;
  }
  if (scaling == Scaling::computed) {
    return outer_scale_of(largest, quantization.element);
  }
  if (scaling == Scaling::measured) {
    return outer_scale_of(given_number(given), quantization.element);
  }
  return static_encoding(scaling, given_number(given)).scale;
}

}  // namespace narrowgauge
