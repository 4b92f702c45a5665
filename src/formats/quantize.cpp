// Round-to-nearest quantization of weights.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/codecs.h"
#include "formats/numbers.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

/// The largest magnitudes on each side of zero.
struct Reach {
  float positive = 0;
  float negative = 0;
};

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

/// The reach of `values`, which start at `[row, column]` of the weight and must be finite.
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

/// Two's complement has one more code below zero than above. The scale's sign turns the longer side
/// of the block towards that code, so the largest weight is exact and the step is amax / 8 where
/// an unsigned scale needs amax / 7 or / 7.5. The step grows only if the shorter side would
/// otherwise end more than half a step past the last code.
float integer_scale(const Reach& reach, int bits) {
  const auto half_range = static_cast<float>(1 << (bits - 1));
  const auto [shorter, longer] = std::minmax(reach.positive, reach.negative);
  const float step = std::max(longer / half_range, shorter / (half_range - 0.5F));
  return reach.positive > reach.negative ? -step : step;
}

/// The scale as it will be stored, so that the codes make up for its rounding.
float stored_scale(const Reach& reach, const Quantization& format) {
  const float largest = std::max(reach.positive, reach.negative);
  if (largest == 0) {
    return 1;
  }
  const float exact = format.element == DType::e4m3
                          ? largest / codecs::E4M3::kLargest
                          : integer_scale(reach, bit_width(format.element));
  const float smallest =
      format.scale_type == DType::f16 ? 0x1p-24F : std::numeric_limits<float>::min();
  return std::copysign(round_to(format.scale_type, std::max(std::abs(exact), smallest)), exact);
}

/// Calls `visit(row, values)` in parallel, with each row widened to fp32.
template <class Visit>
void for_each_row(const Tensor& weight, const Visit& visit) {
  const Matrix rows = as_matrix(weight, "quantize: the weight");
  parallel_for({.items = rows_of(weight), .item_cost = columns_of(weight)}, [&](std::int64_t row) {
    std::vector<float> values(columns_of(weight));
    load_numbers(rows.row(row), weight.dtype(), values);
    visit(row, std::span(values));
  });
}

}  // namespace

QuantizedWeight quantize(const Tensor& weight, const Scheme& scheme) {
  validate(scheme);
  QuantizedWeight plain({}, {.codes = weight});
  if (!scheme.weights) {
    for_each_row(plain.codes(),
                 [](std::int64_t row, std::span<float> values) { checked_reach(values, row, 0); });
    return plain;
  }

  const Quantization& format = *scheme.weights;
  const WeightSpec spec = {.scheme = scheme,
                           .element = format.element,
                           .n = plain.out_features(),
                           .k = plain.in_features()};
  validate(spec);
  const Tensor codes = Tensor::allocate(format.element, {spec.n, spec.k});
  const Tensor scales = Tensor::allocate(format.scale_type, scale_shape(spec));
  const Matrix code_rows = as_matrix(codes, "quantize");
  const Matrix scale_rows = as_matrix(scales, "quantize");
  const std::int64_t group = spec.group_size();

  for_each_row(plain.codes(), [&](std::int64_t row, std::span<float> values) {
    for (std::int64_t begin = 0; begin < spec.k; begin += group) {
      const std::span<float> block = values.subspan(begin, std::min(group, spec.k - begin));
      const float scale = stored_scale(checked_reach(block, row, begin), format);
      require(std::isfinite(scale), "quantize: the weights of row ", row, " are too large for ",
              format.scale_type, " scales");
      store_number(scale_rows.row(row), format.scale_type, begin / group, scale);
      for (float& value : block) {
        value /= scale;
      }
    }
    store_numbers(code_rows.row(row), format.element, values);
  });
  return {scheme, {.codes = codes, .scales = scales}};
}

}  // namespace narrowgauge
