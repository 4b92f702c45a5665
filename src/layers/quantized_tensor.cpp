#include "layers/quantized_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "layers/arguments.h"
#include "ops/scale_layouts.h"

namespace narrowgauge {
namespace {

constexpr Block kPerIndex = {.rows = Block::kWhole, .columns = 1};

bool is_among(DType type, std::initializer_list<DType> types) {
  return std::ranges::find(types, type) != types.end();
}

std::string describe(const Block& block) {
  if (block == kPerRow) {
    return "token";
  }
  if (block == kPerTensor) {
    return "tensor";
  }
  return block == kPerIndex ? "index" : concat(block.rows, "x", block.columns);
}

/// The first rule that a format breaks, or nothing.
std::string_view broken_rule(const QuantizedFormat& format, const Shape& shape) {
  using enum DType;
  const Quantization& quantization = format.quantization;
  const Block& block = quantization.block;
  const bool along_last = axis_of(format, shape) == std::ssize(shape) - 1;
  if (!is_among(quantization.element, {i8, i4, e4m3, e5m2, e2m1})) {
    return "codes must be int8, int4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn";
  }
  if (!is_among(quantization.scale_type, {f32, f16, bf16, e4m3, e8m0})) {
    return "scales must be float32, float16, bfloat16, float8_e4m3fn or float8_e8m0fnu";
  }
  const bool in_rows = block.rows == 1 && block.columns >= 0 && block.columns <= kMaxExtent;
  if (!in_rows && block != kPerTensor && block != kPerIndex) {
    return "a scale must be for a token, up to 2^30 elements along the axis, an index of the axis "
           "or the tensor";
  }
  if (quantization.zero_points == ZeroPoints::offset) {
    return "zero points must be integers";
  }
  if (const std::optional<Block>& outer = quantization.outer_block) {
    if (!in_rows || (*outer != kPerTensor && (*outer != kPerRow || !along_last))) {
      return "an outer scale must lie above blocks, and be for the tensor or, along the last axis, "
             "for each token";
    }
  }
  if (format.scale_layout != ScaleLayout::row_major &&
      (!in_rows || !along_last || bit_width(quantization.scale_type) != 8 ||
       quantization.zero_points != ZeroPoints::none)) {
    return "only one-byte scales of blocks along the last axis, without zeros, can be swizzled";
  }
  if (bit_width(quantization.element) == 4 && !along_last && shape.back() % 2 == 1) {
    return "4-bit codes along another axis than the last need a last axis of even extent";
  }
  return "";
}

void validate(const QuantizedFormat& format, const Shape& shape, std::string_view operation) {
  require(-std::ssize(shape) <= format.axis && format.axis < std::ssize(shape), operation,
          ": the shape ", shape, " has no axis ", format.axis);
  if (const std::string_view rule = broken_rule(format, shape); !rule.empty()) {
    throw InvalidArgument(concat(operation, ": ", rule, ", got ",
                                 describe_activations(format.quantization), " along axis ",
                                 format.axis, " of ", shape));
  }
}

/// Of the scales that `block` gives a tensor, were they not swizzled.
Shape shape_of_scales(const Block& block, Shape shape, std::int64_t axis) {
  const std::int64_t count =
      block.columns == Block::kWhole ? 1 : ceil_div(shape[axis], block.columns);
  if (block.rows == Block::kWhole) {
    return {count};
  }
  shape[axis] = count;
  return shape;
}

}  // namespace

SideShapes::SideShapes(const QuantizedFormat& format, const Shape& shape,
                       std::string_view operation) {
  validate(format, shape, operation);
  const Quantization& quantization = format.quantization;
  const std::int64_t axis = axis_of(format, shape);
  scales = shape_of_scales(quantization.block, shape, axis);
  outer_scales = shape_of_scales(outermost_block(quantization), shape, axis);
  sums = shape_of_scales(kPerRow, shape, std::ssize(shape) - 1);
  if (format.scale_layout != ScaleLayout::row_major) {
    const std::int64_t rows =
        std::accumulate(sums.begin(), sums.end(), std::int64_t{1}, std::multiplies<>());
    scales = {
        ScaleMatrix{.layout = format.scale_layout, .rows = rows, .columns = scales.back()}.size()};
  }
}

std::string describe_activations(const Quantization& quantization) {
  std::string text = concat(quantization.element, " with ", quantization.scale_type, " scales",
                            quantization.zero_points != ZeroPoints::none ? " and zero points" : "",
                            " per ", describe(quantization.block));
  if (quantization.outer_block) {
    text += " and an outer scale per " + describe(*quantization.outer_block);
  }
  return text;
}

std::int64_t axis_of(const QuantizedFormat& format, const Shape& shape) {
  if (format.quantization.block == kPerTensor) {
    return std::ssize(shape) - 1;
  }
  return format.axis < 0 ? format.axis + std::ssize(shape) : format.axis;
}

QuantizedTensor QuantizedTensor::allocate(Context& context, const QuantizedFormat& format,
                                          const Shape& shape) {
  const SideShapes shapes(format, shape, "QuantizedTensor");
  const Quantization& quantization = format.quantization;
  const Tensor codes = context.allocate(quantization.element, shape);
  QuantizedTensor tensor = {.format = format,
                            .codes = codes,
                            .scales = context.allocate(quantization.scale_type, shapes.scales)};
  if (quantization.zero_points != ZeroPoints::none) {
    tensor.zeros = context.allocate(DType::i32, shapes.scales);
  }
  if (quantization.outer_block) {
    tensor.outer_scales = context.allocate(DType::f32, shapes.outer_scales);
  }
  return tensor;
}

void validate(const QuantizedTensor& tensor, std::string_view operation, Device device) {
  const Quantization& quantization = tensor.format.quantization;
  const SideShapes shapes(tensor.format, tensor.codes.shape(), operation);
  require(tensor.codes.dtype() == quantization.element, operation, ": the codes must be ",
          quantization.element, ", as their format says, got ", tensor.codes.dtype());

  const auto check_part = [&](const std::optional<Tensor>& part, const char* name, bool wanted,
                              DType dtype, const Shape& shape) {
    if (part.has_value() != wanted) {
      throw InvalidArgument(concat(operation, ": ", describe_activations(quantization),
                                   wanted ? " needs " : " takes no ", name));
    }
    if (part) {
      check_array(*part, std::string(operation) + ": the " + name, device, dtype, shape);
    }
  };
  check_part(tensor.scales, "scales", true, quantization.scale_type, shapes.scales);
  check_part(tensor.zeros, "zeros", quantization.zero_points != ZeroPoints::none, DType::i32,
             shapes.scales);
  check_part(tensor.outer_scales, "outer scales", quantization.outer_block.has_value(), DType::f32,
             shapes.outer_scales);
  if (tensor.sums) {
    const DType type = tensor.sums->dtype();
    require(type == DType::f32 || type == DType::f16, operation,
            ": the sums must be float32 or float16, got ", type);
    check_part(tensor.sums, "sums", true, type, shapes.sums);
  }
}

void check_finite(const Tensor& scales, std::string_view what) {
  if (!scales.device().is_host()) {
    return;
  }
  std::array<float, 1024> buffer = {};
  const std::int64_t count = scales.elements();
  for (std::int64_t begin = 0; begin < count; begin += std::ssize(buffer)) {
    const std::span values = std::span(buffer).first(std::min(std::ssize(buffer), count - begin));
    load_numbers(bytes_in(scales).data() + bytes_of(scales.dtype(), begin), scales.dtype(), values);
    const auto found = std::ranges::find_if_not(values, [](float x) { return std::isfinite(x); });
    if (found != values.end()) {
      throw InvalidArgument(concat(what, " must be finite, got ", *found, " at index ",
                                   begin + (found - values.begin())));
    }
  }
}

void validate_input(const QuantizedTensor& tensor, std::string_view operation, Device device) {
  validate(tensor, operation, device);
  // Nothing writes the scale of an empty tensor.
  if (tensor.codes.elements() == 0) {
    return;
  }
  check_finite(tensor.scales, std::string(operation) + ": the scales");
  if (tensor.outer_scales) {
    check_finite(*tensor.outer_scales, std::string(operation) + ": the outer scales");
  }
}

}  // namespace narrowgauge
