#include "formats/scale_choice.h"

#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/block_scales.h"
#include "formats/codecs.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

/// QServe's first level stops here, so that half a step of its second, at most 8, still fits int8.
constexpr float kQServeReach = 119;

/// The least that every float type holds.
constexpr float kEmptyGroupScale = 0x1p-24F;

/// Compares bits, which vectorises where a float maximum does not, and lets NaN win.
Reach reach_of(std::span<const float> values) {
  std::int32_t positive = 0;
  std::int32_t negative = 0;
  for (const float value : values) {
    positive = std::max(positive, codecs::bits_of(value));
    negative = std::max(negative, codecs::bits_of(-value));
  }
  return {.positive = codecs::float_of(positive), .negative = codecs::float_of(negative)};
}

/// Two's complement has one more code below zero than above. The scale's sign turns the longer side
/// of the block towards that code, so the largest weight is exact and the step is amax / 8 where
/// an unsigned scale needs amax / 7 or / 7.5. The step grows only if the shorter side would
/// otherwise end more than half a step past the last code.
float symmetric_integer_scale(const Reach& reach, const Quantization& format) {
  const float half_range = largest_code(format.element) + 1;
  const auto [shorter, longer] = std::minmax(reach.positive, reach.negative);
  const float step =
      stored_scale(std::max(longer / half_range, shorter / (half_range - 0.5F)), format.scale_type);
  return reach.positive > reach.negative ? -step : step;
}

/// Spreads the codes from the block's least value to its greatest, with 0 between them.
BlockScale asymmetric_scale(const Reach& reach, const Quantization& format) {
  const float half_range = largest_code(format.element) + 1;
  const float steps = 2 * half_range - 1;
  const auto step = static_cast<float>((double{reach.positive} + reach.negative) / steps);
  const float scale = format.scale_type == DType::u8 ? std::max(std::ceil(step), 1.0F)
                                                     : stored_scale(step, format.scale_type);
  const float zero = format.zero_points == ZeroPoints::integer
                         ? round_to(format.element, reach.negative / scale - half_range)
                         : round_to(format.scale_type, half_range * scale - reach.negative);
  return {.scale = scale, .zero = zero};
}

}  // namespace

Reach checked_reach(std::span<const float> values, std::int64_t row, std::int64_t column) {
  const Reach reach = reach_of(values);
  if (!std::isfinite(reach.positive) || !std::isfinite(reach.negative)) {
    const auto bad =
        std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
    throw InvalidArgument(concat("quantize: weights must be finite, got ", *bad, " at [", row, ", ",
                                 column + (bad - values.begin()), "]"));
  }
  return reach;
}

float stored_scale(float scale, DType type) {
  const float smallest = type == DType::f16 ? 0x1p-24F : std::numeric_limits<float>::min();
  return round_to(type, std::max(scale, smallest));
}

float choose_outer_scale(const Reach& reach, const Quantization& format) {
  if (reach.largest() == 0) {
    return 1;
  }
  if (format.scale_type == DType::e4m3) {
    return outer_scale_of(reach.largest(), format.element);
  }
  // Under AWQ's alpha, code x scale spans the range of e4m3.
  const float inner_reach = format.scale_type == DType::u8 ? kQServeReach : codecs::E4M3::kLargest;
  return std::max(reach.largest() / inner_reach, kSmallestOuterScale);
}

BlockScale choose_block_scale(const Reach& reach, float outer, const Quantization& format) {
  if (format.scale_type == DType::e4m3) {
    return {.scale = codecs::E4M3::decode(e4m3_scale_byte(reach.largest(), format.element, outer))};
  }
  const Reach inner = {.positive = reach.positive / outer, .negative = reach.negative / outer};
  if (format.scale_type == DType::e8m0) {
    const std::uint8_t byte = mx_scale_byte(inner.largest(), format.element, format.scale_rule);
    return {.scale = codecs::E8M0::decode(byte)};
  }
  if (reach.largest() == 0) {
    // Kernels measure a row's groups against its largest scale, which an empty one must not have.
    const bool is_group = format.block.columns != Block::kWhole && is_float(format.scale_type);
    return {.scale = is_group ? kEmptyGroupScale : 1};
  }
  if (format.zero_points != ZeroPoints::none) {
    return asymmetric_scale(inner, format);
  }
  if (format.element == DType::i4 || format.element == DType::i8) {
    return {.scale = symmetric_integer_scale(inner, format)};
  }
  return {.scale = stored_scale(inner.largest() / largest_code(format.element), format.scale_type)};
}

}  // namespace narrowgauge
