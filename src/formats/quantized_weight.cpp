#include "narrowgauge/quantized_weight.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/codecs.h"
#include "formats/numbers.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

Tensor with_plain_rows(const Tensor& tensor) {
  return is_matrix(tensor) && is_element_aligned(tensor) ? tensor : convert(tensor, tensor.dtype());
}

void check_scale_layout(const Tensor& scales, const WeightSpec& spec, DType type) {
  require(scales.device().is_host(), "weight: the scales must be on the host, got ",
          scales.device());
  require(scales.dtype() == type && scales.shape() == scale_shape(spec), "weight: the scales of a ",
          Shape{spec.n, spec.k}, " weight in scheme ", spec.scheme.name(), " must be ", type, " ",
          scale_shape(spec), ", got ", scales.dtype(), " ", scales.shape());
}

void check_scales_are_finite(const Tensor& scales) {
  const Matrix matrix = as_matrix(scales, "weight: the scales");
  parallel_for({.items = rows_of(scales), .item_cost = columns_of(scales)}, [&](std::int64_t row) {
    std::vector<float> values(columns_of(scales));
    load_numbers(matrix.row(row), scales.dtype(), values);
    for (std::size_t group = 0; group < values.size(); ++group) {
      require(std::isfinite(values[group]), "weight: scales must be finite, got ", values[group],
              " at [", row, ", ", group, "]");
    }
  });
}

void check_no_fp8_nan(const Tensor& codes) {
  const Matrix matrix = as_matrix(codes, "weight: the codes");
  parallel_for({.items = rows_of(codes), .item_cost = columns_of(codes)}, [&](std::int64_t row) {
    std::uint8_t largest = 0;
    for (const std::uint8_t code : std::span(matrix.row<std::uint8_t>(row), columns_of(codes))) {
      largest = std::max<std::uint8_t>(largest, code & 0x7F);
    }
    require(largest != codecs::E4M3::kNan, "weight: codes must not be NaN, got one in row ", row);
  });
}

}  // namespace

QuantizedWeight::QuantizedWeight(const Scheme& scheme, WeightTensors tensors)
    : scheme_(scheme), tensors_(std::move(tensors)) {
  require(codes().shape().size() == 2, "weight: the shape must be [N, K], got ", codes().shape());
  require(codes().device().is_host(), "weight: must be on the host, got ", codes().device());
  const WeightSpec spec = spec_of(*this);
  validate(spec);
  require(tensors_.scales.has_value() == scheme.weights.has_value(), "weight: scheme ",
          scheme.name(), scheme.weights ? " needs scales, got none" : " takes no scales");

  if (tensors_.scales && scheme.weights) {
    check_scale_layout(*tensors_.scales, spec, scheme.weights->scale_type);
    tensors_.scales = with_plain_rows(*tensors_.scales);
    check_scales_are_finite(*tensors_.scales);
  }
  tensors_.codes = with_plain_rows(tensors_.codes);
  if (spec.element == DType::e4m3) {
    check_no_fp8_nan(codes());
  }
}

Tensor dequantize(const QuantizedWeight& weight) {
  Tensor result = convert(weight.codes(), DType::f32);
  const std::optional<Tensor>& scales = weight.scales();
  if (!scales) {
    return result;
  }
  const WeightSpec spec = spec_of(weight);
  const std::int64_t group = spec.group_size();
  const Matrix value_rows = as_matrix(result, "dequantize");
  const Matrix scale_rows = as_matrix(*scales, "dequantize");
  parallel_for({.items = spec.n, .item_cost = spec.k}, [&](std::int64_t row) {
    for (std::int64_t begin = 0; begin < spec.k; begin += group) {
      const float scale = load_number(scale_rows.row(row), scales->dtype(), begin / group);
      const std::int64_t count = std::min(group, spec.k - begin);
      for (float& value : std::span(value_rows.row<float>(row) + begin, count)) {
        value *= scale;
      }
    }
  });
  return result;
}

}  // namespace narrowgauge
