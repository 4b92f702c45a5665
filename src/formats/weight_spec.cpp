#include "formats/weight_spec.h"

#include <cstring>
#include <string_view>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/limits.h"

namespace narrowgauge {
namespace {

/// The most products of -128 and -128 whose sum fits in int32.
constexpr std::int64_t kMaxIntegerSumLength = 131071;

/// The first rule that a scheme breaks, or nothing.
std::string_view broken_rule(const Scheme& scheme) {
  if (!scheme.weights) {
    return scheme.activations ? "quantized activations need quantized weights" : "";
  }
  const Quantization& weights = *scheme.weights;
  if (!is_float(weights.scale_type)) {
    return "weight scales must be float32, float16 or bfloat16";
  }
  if (weights.block.rows != 1) {
    return "each output channel must have scales of its own";
  }
  const std::int64_t group = weights.block.columns;
  if (!scheme.activations) {
    if (weights.element != DType::i4 && weights.element != DType::i8) {
      return "with unquantized activations, weights must be int4 or int8";
    }
    if (group < 0 || group % 32 != 0 || group > kMaxExtent) {
      return "the group size must be a multiple of 32 up to 2^30, or 0 for one scale per channel";
    }
    return "";
  }

  const Quantization& activations = *scheme.activations;
  if (weights.element != activations.element ||
      (weights.element != DType::i8 && weights.element != DType::e4m3)) {
    return "weights and activations must both be int8 or both be float8_e4m3fn";
  }
  if (group != Block::kWhole) {
    return "with quantized activations, weights have one scale per channel and no group size";
  }
  if (activations.block != Block{} || activations.scale_type != DType::f32) {
    return "activations must have one float32 scale per token";
  }
  return "";
}

Tensor zeros(DType type, const Shape& shape) {
  Tensor tensor = Tensor::allocate(type, shape);
  std::memset(tensor.data(), 0, dense_bytes(type, shape));
  return tensor;
}

}  // namespace

WeightSpec spec_of(const QuantizedWeight& weight) {
  return {.scheme = weight.scheme(),
          .element = weight.codes().dtype(),
          .n = weight.out_features(),
          .k = weight.in_features()};
}

void validate(const Scheme& scheme) {
  const std::string_view rule = broken_rule(scheme);
  if (!rule.empty()) {
    throw InvalidArgument(concat("scheme ", scheme.name(), " is not supported: ", rule));
  }
}

void validate(const WeightSpec& spec) {
  validate(spec.scheme);
  if (spec.scheme.weights) {
    require(spec.element == spec.scheme.weights->element, "weight: the codes of scheme ",
            spec.scheme.name(), " must be ", spec.scheme.weights->element, ", got ", spec.element);
  } else {
    require(is_float(spec.element),
            "weight: an unquantized weight must be float32, float16 or bfloat16, got ",
            spec.element);
  }
  require(0 <= spec.n && spec.n <= kMaxExtent && 1 <= spec.k && spec.k <= kMaxExtent,
          "weight: N must be 0 to 2^30 and K 1 to 2^30, got N = ", spec.n, " and K = ", spec.k);
  if (spec.scheme.activations && spec.scheme.activations->element == DType::i8) {
    require(spec.k <= kMaxIntegerSumLength, "weight: scheme ", spec.scheme.name(),
            " sums in int32, so K must be at most ", kMaxIntegerSumLength, ", got ", spec.k);
  }
}

Shape scale_shape(const WeightSpec& spec) {
  return {spec.n, spec.scheme.weights ? ceil_div(spec.k, spec.group_size()) : 0};
}

WeightTensors allocate_tensors(const WeightSpec& spec) {
  WeightTensors tensors = {.codes = zeros(spec.element, {spec.n, spec.k})};
  if (spec.scheme.weights) {
    tensors.scales = zeros(spec.scheme.weights->scale_type, scale_shape(spec));
  }
  return tensors;
}

}  // namespace narrowgauge
