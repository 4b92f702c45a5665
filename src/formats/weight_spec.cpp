#include "formats/weight_spec.h"

#include <string_view>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/limits.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

/// The most products of -128 and -128 whose sum fits in int32.
constexpr std::int64_t kMaxIntegerSumLength = 131071;

// Each of these returns the first rule that is broken, or nothing.

std::string_view broken_block_rule(const Quantization& weights) {
  const auto [rows, columns] = weights.block;
  const bool is_nvfp4_group = columns == 16 && weights.scale_type == DType::e4m3;
  if (!is_nvfp4_group && (columns < 0 || columns % 32 != 0 || columns > kMaxExtent)) {
    return "the group size must be a multiple of 32 up to 2^30, 16 under float8_e4m3fn scales, "
           "or 0 for one scale per channel";
  }
  if (rows < 0 || rows > kMaxExtent) {
    return "a block must have 1 to 2^30 rows, or 0 for all";
  }
  if (weights.outer_block && !is_per_row_or_tensor(*weights.outer_block)) {
    return "outer scales must be per channel or per tensor";
  }
  return "";
}

std::string_view broken_type_rule(const Quantization& weights) {
  const DType scale = weights.scale_type;
  if (weights.element == DType::e4m3 || weights.element == DType::e2m1) {
    if (!is_float(scale) && scale != DType::e8m0 && scale != DType::e4m3) {
      return "weight scales must be float32, float16, bfloat16, float8_e4m3fn or float8_e8m0fnu";
    }
    if (scale == DType::e4m3 && weights.element != DType::e2m1) {
      return "float8_e4m3fn scales need float4_e2m1fn codes";
    }
    return weights.zero_points == ZeroPoints::none ? "" : "only integer weights have zero points";
  }
  if (weights.element != DType::i4 && weights.element != DType::i8) {
    return "weights must be int4, int8, float8_e4m3fn or float4_e2m1fn";
  }
  if (scale == DType::u8) {
    const bool is_qserve = weights.element == DType::i4 && weights.block.columns != Block::kWhole &&
                           weights.zero_points == ZeroPoints::integer && weights.outer_block;
    return is_qserve ? "" : "uint8 scales need int4 groups, integer zero points and outer scales";
  }
  return is_float(scale) ? "" : "integer weights need float32, float16, bfloat16 or uint8 scales";
}

std::string_view broken_activation_rule(const Quantization& activations) {
  const DType element = activations.element;
  const Block& block = activations.block;
  if (activations.zero_points != ZeroPoints::none &&
      (activations.zero_points != ZeroPoints::integer || element != DType::i8)) {
    return "only int8 activations have zero points, and only integer ones";
  }
  if (activations.scale_type == DType::e4m3) {
    const bool is_nvfp4 = element == DType::e2m1 && block == Block{.columns = 16} &&
                          activations.outer_block && is_per_row_or_tensor(*activations.outer_block);
    return is_nvfp4 ? ""
                    : "activations under float8_e4m3fn scales must be float4_e2m1fn in groups of "
                      "16, with an outer scale per token or per tensor";
  }
  if (activations.outer_block) {
    return "only activations under float8_e4m3fn scales have an outer scale";
  }
  if (activations.scale_type == DType::e8m0) {
    const bool is_mx =
        (element == DType::e4m3 || element == DType::e5m2 || element == DType::e2m1) &&
        block == Block{.columns = 32};
    return is_mx ? ""
                 : "MX activations must be float8_e4m3fn, float8_e5m2 or float4_e2m1fn in groups "
                   "of 32";
  }
  if (activations.scale_type != DType::f32 || (element != DType::i8 && element != DType::e4m3)) {
    return "activations must be MX, NVFP4, or int8 or float8_e4m3fn under float32 scales";
  }
  if (!is_per_row_or_tensor(block) && (element != DType::e4m3 || block != Block{.columns = 128})) {
    return "activations have one float32 scale per token or per tensor, or in float8_e4m3fn per "
           "group of 128";
  }
  return "";
}

/// Whether the weights are int8 codes, or decode to those.
bool meets_int8_codes(const Quantization& weights) {
  const bool per_channel = weights.block.columns == Block::kWhole;
  if (weights.element == DType::i8) {
    return per_channel && weights.zero_points == ZeroPoints::none;
  }
  return weights.element == DType::i4 && (per_channel || weights.scale_type == DType::u8);
}

/// Whether e4m3 holds each code less its zero, and a scale covers whole tensor-core steps.
bool meets_fp8_codes(const Quantization& weights) {
  return weights.element != DType::i8 && weights.scale_type != DType::u8 &&
         weights.zero_points != ZeroPoints::offset && weights.block.columns % 32 == 0;
}

bool meets_codes(const Quantization& weights, const Quantization& activations) {
  if (activations.scale_type != DType::f32) {
    return false;
  }
  return activations.element == DType::i8 ? meets_int8_codes(weights) : meets_fp8_codes(weights);
}

/// Expanded activations meet any weight, so the rules are for those that bf16 would round.
std::string_view broken_product_rule(const Quantization& weights, const Quantization& activations) {
  if (meets_codes(weights, activations)) {
    return "";
  }
  if (activations.zero_points != ZeroPoints::none) {
    return "int8 activations with zero points need symmetric int8 weights per channel, or int4 "
           "weights per channel or under uint8 group scales";
  }
  if (activations.scale_type == DType::f32 && !is_per_row_or_tensor(activations.block)) {
    return "float8_e4m3fn activations in groups of 128 take no int8 weights, uint8 scales, offsets "
           "or groups of 16";
  }
  return "";
}

}  // namespace

std::optional<DType> WeightSpec::code_operand() const {
  const auto& [weights, activations] = scheme;
  const bool as_codes = weights && activations && meets_codes(*weights, *activations);
  return as_codes ? std::optional(activations->element) : std::nullopt;
}

WeightSpec spec_of(const QuantizedWeight& weight) {
  return {.scheme = weight.scheme(),
          .element = weight.codes().dtype(),
          .n = weight.out_features(),
          .k = weight.in_features()};
}

void validate(const Scheme& scheme) {
  const auto check = [&](std::string_view broken_rule) {
    if (!broken_rule.empty()) {
      throw InvalidArgument(concat("scheme ", scheme.name(), " is not supported: ", broken_rule));
    }
  };
  if (!scheme.weights) {
    check(scheme.activations ? "quantized activations need quantized weights" : "");
    return;
  }
  check(broken_type_rule(*scheme.weights));
  check(broken_block_rule(*scheme.weights));
  if (scheme.activations) {
    check(broken_activation_rule(*scheme.activations));
    check(broken_product_rule(*scheme.weights, *scheme.activations));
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
  if (spec.code_operand() == DType::i8) {
    require(spec.k <= kMaxIntegerSumLength, "weight: scheme ", spec.scheme.name(),
            " sums in int32, so K must be at most ", kMaxIntegerSumLength, ", got ", spec.k);
  }
}

Shape blocks_of(const Block& block, std::int64_t n, std::int64_t k) {
  return {block.rows == Block::kWhole ? 1 : ceil_div(n, block.rows),
          block.columns == Block::kWhole ? 1 : ceil_div(k, block.columns)};
}

Scheme expert_scheme(Scheme scheme) {
  if (std::optional<Quantization>& format = scheme.activations) {
    (format->outer_block ? *format->outer_block : format->block).rows = 1;
  }
  return scheme;
}

Shape scale_shape(const WeightSpec& spec) {
  return spec.scheme.weights ? blocks_of(spec.scheme.weights->block, spec.n, spec.k)
                             : Shape{spec.n, 0};
}

WeightTensors allocate_tensors(const WeightSpec& spec) {
  WeightTensors tensors = {.codes = zero_filled(spec.element, {spec.n, spec.k})};
  if (!spec.scheme.weights) {
    return tensors;
  }
  const Quantization& format = *spec.scheme.weights;
  tensors.scales = zero_filled(format.scale_type, scale_shape(spec));
  if (const std::optional<DType> type = zero_type_of(format)) {
    tensors.zeros = zero_filled(*type, scale_shape(spec));
  }
  if (format.outer_block) {
    tensors.outer_scales = zero_filled(DType::f32, blocks_of(*format.outer_block, spec.n, spec.k));
  }
  return tensors;
}

}  // namespace narrowgauge
