#include "backends/reference/encoding.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/block_scales.h"
#include "ops/row_scaling.h"

// `std::max` and `std::min` pass on a NaN that comes first.
namespace narrowgauge::reference {
namespace {

constexpr float kSmallestF16 = 0x1p-24F;
constexpr float kLargestF16 = 65504;

Encoding symmetric_encoding(const Prologue::Problem& problem, float largest) {
  const Quantization& quantization = problem.quantization.value();
  largest = std::max(largest, RowScaling::floor(problem.input));
  if (quantization.element == DType::i8 && quantization.scale_type == DType::f16) {
    largest = std::max(largest, 127 * kSmallestF16);
  }
  const RowScaling scaling = RowScaling::of(largest, quantization.element);
  return {.scale = scaling.scale, .multiplier = scaling.multiplier};
}

Encoding asymmetric_encoding(std::span<const float> row) {
  const float largest = largest_magnitude(row);
  if (!std::isfinite(largest)) {
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    return {.scale = kNan, .divisor = kNan, .zero = 0};
  }
  const auto [least, greatest] = std::ranges::minmax(row);
  const float scale = std::max({greatest - least, largest / 16, 1e-6F}) / 255;
  const float zero = std::nearbyint(-128 - least / scale);
  return {.scale = scale, .divisor = scale, .zero = static_cast<std::int32_t>(zero)};
}

Encoding bounded_encoding(float largest, float bound) {
  const float scale = std::max(std::min(largest, bound) / 448, 1.0F / 229376);
  return {.scale = scale, .divisor = scale};
}

float power_of_two_at_least(float value) {
  if (!std::isfinite(value) || value == 0) {
    return value;
  }
  const float below = std::ldexp(1.0F, std::ilogb(value));
  return below == value ? value : 2 * below;
}

float block_scale(const BlockScaling& scaling, float largest) {
  const Quantization& format = scaling.quantization;
  if (format.scale_type == DType::e8m0) {
    return codecs::E8M0::decode(
        mx_scale_byte(largest / scaling.outer, format.element, format.scale_rule));
  }
  if (format.scale_type == DType::e4m3) {
    return codecs::E4M3::decode(e4m3_scale_byte(largest, format.element, scaling.outer));
  }
  float scale = std::max(largest, 1e-10F) / (largest_code(format.element) * scaling.outer);
  if (scaling.power_of_two) {
    scale = power_of_two_at_least(scale);
  }
  if (format.scale_type == DType::f16) {
    scale = std::min(std::max(scale, kSmallestF16), kLargestF16);
  }
  return round_to(format.scale_type, scale);
}

}  // namespace

float Encoding::operator()(float value) const {
  if (divisor == 0) {
    return 0;
  }
  const float scaled = value * multiplier / divisor;
  return zero ? std::nearbyint(scaled) + static_cast<float>(*zero) : scaled;
}

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) {
    if (std::isnan(value)) {
      return std::abs(value);
    }
    largest = std::max(largest, std::abs(value));
  }
  return largest;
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

Encoding row_encoding(const Prologue::Problem& problem, const Given& given,
                      std::span<const float> row) {
  const Quantization& quantization = problem.quantization.value();
  const bool has_zero = quantization.zero_points != ZeroPoints::none;
  Encoding encoding;
  if (problem.scaling == Scaling::computed) {
    encoding =
        has_zero ? asymmetric_encoding(row) : symmetric_encoding(problem, largest_magnitude(row));
  } else if (problem.scaling == Scaling::measured) {
    encoding = symmetric_encoding(problem, given_number(given));
  } else if (problem.scaling == Scaling::bounded) {
    encoding = bounded_encoding(largest_magnitude(row), given_number(given));
  } else {
    encoding = static_encoding(problem.scaling, given_number(given));
    encoding.zero = has_zero ? std::optional(given.zero_point) : std::nullopt;
  }
  if (quantization.scale_type == DType::f16) {
    encoding.scale = std::min(encoding.scale, kLargestF16);
  }
  return encoding;
}

Encoding BlockScaling::encoding(std::span<const float> block) const {
  const float scale = block_scale(*this, largest_magnitude(block));
  return {.scale = scale, .divisor = scale * outer};
}

float outer_scale(const Quantization& quantization, Scaling scaling, const Given& given,
                  std::span<const float> row) {
  if (!quantization.outer_block) {
    return 1;
  }
  if (scaling == Scaling::computed) {
    return outer_scale_of(largest_magnitude(row), quantization.element);
  }
  if (scaling == Scaling::measured) {
    return outer_scale_of(given_number(given), quantization.element);
  }
  return static_encoding(scaling, given_number(given)).scale;
}

}  // namespace narrowgauge::reference
