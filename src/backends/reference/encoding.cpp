#include "backends/reference/encoding.h"

#include <algorithm>
#include <cmath>

#include "formats/block_scales.h"
#include "formats/numbers.h"

// `std::max` and `std::min` pass on a NaN that comes first.
namespace narrowgauge::reference {
namespace {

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

RowRange range_of(std::span<const float> row) {
  const auto [least, greatest] = std::ranges::minmax(row);
  return {.largest = largest_magnitude(row), .least = least, .greatest = greatest};
}

Encoding BlockScaling::encoding(std::span<const float> block) const {
  const float scale = block_scale(*this, largest_magnitude(block));
  return {.scale = scale, .divisor = scale * outer};
}

}  // namespace narrowgauge::reference
