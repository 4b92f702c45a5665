#include "narrowgauge/quantized_weight.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/codecs.h"
#include "formats/numbers.h"
#include "formats/row_decoder.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

/// What a scheme asks of one of a weight's tensors.
struct Expected {
  std::string_view name;
  /// None if the scheme has no such tensor.
  std::optional<DType> type;
  Shape shape;
};

/// Checks a tensor's presence, type and shape, and makes it a matrix with plain rows.
void admit(std::optional<Tensor>& tensor, const Expected& expected, const WeightSpec& spec) {
  if (tensor.has_value() != expected.type.has_value()) {
    throw InvalidArgument(concat("weight: scheme ", spec.scheme.name(),
                                 tensor ? " takes no " : " needs ", expected.name,
                                 tensor ? "" : ", got none"));
  }
  if (!tensor || !expected.type) {
    return;
  }
  require(tensor->device().is_host(), "weight: the ", expected.name, " must be on the host, got ",
          tensor->device());
  const bool is_flat_column = tensor->shape().size() < 2 && expected.shape.size() == 2 &&
                              expected.shape == Shape{tensor->elements(), 1};
  if (tensor->dtype() != expected.type || (tensor->shape() != expected.shape && !is_flat_column)) {
    throw InvalidArgument(concat("weight: the ", expected.name, " of a ", Shape{spec.n, spec.k},
                                 " weight in scheme ", spec.scheme.name(), " must be ",
                                 *expected.type, " ", expected.shape, ", got ", tensor->dtype(),
                                 " ", tensor->shape()));
  }
  tensor = is_flat_column ? reshaped(convert(*tensor, tensor->dtype()), expected.shape)
                          : with_plain_rows(*tensor);
}

void admit_tensors(WeightTensors& tensors, const WeightSpec& spec) {
  const Quantization format = spec.scheme.weights.value_or(Quantization{});
  const auto type_if = [](bool wanted, DType type) {
    return wanted ? std::optional(type) : std::nullopt;
  };
  Shape blocks = scale_shape(spec);
  // A shard of an act-order weight has inputs from any of the whole weight's groups.
  if (tensors.groups && spec.has_group_scales() && tensors.scales &&
      tensors.scales->shape().size() == 2) {
    blocks[1] = columns_of(*tensors.scales);
  }
  const bool is_quantized = spec.scheme.weights.has_value();
  admit(tensors.scales, {"scales", type_if(is_quantized, format.scale_type), blocks}, spec);
  admit(tensors.zeros, {"zeros", zero_type_of(format), blocks}, spec);
  admit(tensors.outer_scales,
        {"outer scales", type_if(format.outer_block.has_value(), DType::f32),
         blocks_of(format.outer_block.value_or(kPerTensor), spec.n, spec.k)},
        spec);
  admit(tensors.groups, {"groups", type_if(is_quantized && tensors.groups, DType::i32), {spec.k}},
        spec);
  if (tensors.input_multipliers) {
    const DType type = tensors.input_multipliers->dtype();
    require(is_float(type),
            "weight: the input multipliers must be float32, float16 or bfloat16, got ", type);
    admit(tensors.input_multipliers, {"input multipliers", type, {spec.k}}, spec);
  }
  tensors.codes = with_plain_rows(tensors.codes);
}

struct Bounds {
  float lowest = -std::numeric_limits<float>::max();
  float highest = std::numeric_limits<float>::max();
  std::string_view in_words = "be finite";
};

constexpr Bounds kInt4 = {.lowest = -8, .highest = 7, .in_words = "be -8 to 7"};
constexpr Bounds kInt8 = {.lowest = -128, .highest = 127, .in_words = "be -128 to 127"};

void check_row(std::span<const float> values, std::int64_t row, std::string_view name,
               const Bounds& bounds) {
  const auto bad = std::ranges::find_if_not(
      values, [&](float value) { return bounds.lowest <= value && value <= bounds.highest; });
  if (bad != values.end()) {
    throw InvalidArgument(concat("weight: ", name, " must ", bounds.in_words, ", got ", *bad,
                                 " at [", row, ", ", bad - values.begin(), "]"));
  }
}

void check_values(const std::optional<Tensor>& tensor, std::string_view name,
                  const Bounds& bounds = {}) {
  if (tensor) {
    parallel_for({.items = rows_of(*tensor), .item_cost = columns_of(*tensor)},
                 [&](std::int64_t row) { check_row(load_row(*tensor, row), row, name, bounds); });
  }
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

void check_groups(const Tensor& groups, std::int64_t count, const Scheme& scheme) {
  if (scheme.activations && scheme.activations->block.columns != Block::kWhole) {
    throw InvalidArgument(concat("weight: scheme ", scheme.name(),
                                 " quantizes neighbouring inputs together, so it takes no groups"));
  }
  const Indices indices = indices_in(groups);
  for (std::size_t input = 0; input < indices.size(); ++input) {
    require(0 <= indices[input] && indices[input] < count, "weight: groups must be 0 to ",
            count - 1, ", got ", indices[input], " at [", input, "]");
  }
}

/// Unquantized activations ignore a calibration, so that any weight can be run weight-only.
void check_calibration(const WeightTensors& tensors, const Scheme& scheme) {
  const std::optional<Quantization>& activations = scheme.activations;
  if (tensors.input_scale) {
    require(std::isfinite(*tensors.input_scale) && *tensors.input_scale > 0,
            "weight: the input scale must be finite and positive, got ", *tensors.input_scale);
    require(!activations || activations->outer_block || is_per_row_or_tensor(activations->block),
            "weight: scheme ", scheme.name(),
            " computes a scale for each group of inputs, so it takes no input scale; got ",
            *tensors.input_scale);
  }
  const bool takes_zero_point =
      tensors.input_scale && (!activations || activations->zero_points != ZeroPoints::none);
  require(tensors.input_zero_point == 0 || takes_zero_point,
          "weight: an input zero point needs an input scale and activations with zero points, got ",
          tensors.input_zero_point);
}

void check_fits_int8(const Quantization& format, const WeightTensors& tensors) {
  const RowDecoder decoder(format, tensors);
  parallel_for({.items = rows_of(tensors.codes), .item_cost = columns_of(tensors.codes)},
               [&](std::int64_t row) {
                 check_row(decoder.integers(row), row, "(code - zero) x scale", kInt8);
               });
}

}  // namespace

QuantizedWeight::QuantizedWeight(const Scheme& scheme, WeightTensors tensors)
    : scheme_(scheme), tensors_(std::move(tensors)) {
  require(codes().shape().size() == 2, "weight: the shape must be [N, K], got ", codes().shape());
  require(codes().device().is_host(), "weight: must be on the host, got ", codes().device());
  const WeightSpec spec = spec_of(*this);
  validate(spec);
  admit_tensors(tensors_, spec);

  const bool has_int4_zeros =
      spec.element == DType::i4 && tensors_.zeros && tensors_.zeros->dtype() == DType::i8;
  check_values(tensors_.scales, "scales");
  check_values(tensors_.zeros, "zeros", has_int4_zeros ? kInt4 : Bounds{});
  check_values(tensors_.outer_scales, "outer scales");
  check_values(tensors_.input_multipliers, "input multipliers");
  check_calibration(tensors_, scheme);
  if (tensors_.groups && tensors_.scales) {
    check_groups(*tensors_.groups, columns_of(*tensors_.scales), scheme);
  }
  if (spec.element == DType::e4m3) {
    check_no_fp8_nan(codes());
  }
  if (scheme.weights && spec.has_group_scales() && spec.code_operand() == DType::i8) {
    check_fits_int8(*scheme.weights, tensors_);
  }
}

Tensor dequantize(const QuantizedWeight& weight) {
  const std::optional<Quantization>& format = weight.scheme().weights;
  if (!format) {
    return convert(weight.codes(), DType::f32);
  }
  Tensor result = Tensor::allocate(DType::f32, weight.codes().shape());
  const RowDecoder decoder(*format, weight.tensors());
  parallel_for({.items = weight.out_features(), .item_cost = weight.in_features()},
               [&](std::int64_t row) { store_row(result, row, decoder.values(row)); });
  return result;
}

}  // namespace narrowgauge
