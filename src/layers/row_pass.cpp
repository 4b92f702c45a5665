#include "layers/row_pass.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "formats/numbers.h"
#include "layers/quantized_tensor.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

/// Scratch starts with room for a measurement.
constexpr std::int64_t kMeasurementBytes = 256;

std::int64_t product(Shape::const_iterator first, Shape::const_iterator last) {
  return std::accumulate(first, last, std::int64_t{1}, std::multiplies<>());
}

/// Whether ops/prologue.h lists the format.
bool prologue_has(const QuantizedTensor& y) {
  using enum DType;
  const Quantization& format = y.format.quantization;
  const Shape& shape = y.codes.shape();
  if (axis_of(y.format, shape) != std::ssize(shape) - 1) {
    return false;
  }
  const DType element = format.element;
  const DType scale = format.scale_type;
  if (format.zero_points != ZeroPoints::none && (element != i8 || scale != f32)) {
    return false;
  }
  if (format.outer_block) {
    return format.block.columns == 16 && element == e2m1 && scale == e4m3;
  }
  switch (format.block.columns) {
    case Block::kWhole:
      return (element == i8 || element == e4m3) && (scale == f32 || scale == f16);
    case 128:
      return element == e4m3 && scale == f32;
    case 32:
      return (element == e4m3 || element == e5m2 || element == e2m1) && scale == e8m0;
    default:
      return false;
  }
}

/// The first rule that a request to quantize breaks, or nothing.
std::string_view broken_rule(const QuantizedTensor& y, const QuantizeOptions& options) {
  const Quantization& format = y.format.quantization;
  const bool in_prologue = prologue_has(y);
  const bool in_rows = in_prologue && format.block.columns == Block::kWhole;
  const bool has_zeros = format.zero_points != ZeroPoints::none;
  const bool shared = format.block.rows == Block::kWhole;
  if (has_zeros && !in_rows) {
    return "zero points need int8 with a float32 scale per token or tensor, along the last axis";
  }
  if (y.sums && !in_rows) {
    return "row sums need int8 or float8_e4m3fn per token or tensor, along the last axis";
  }
  if (options.scale && outermost_block(format).rows != Block::kWhole) {
    return "a static scale needs a format whose outermost scale is per tensor or per index";
  }
  if (options.scale && options.scale->zero_point != 0 && !has_zeros) {
    return "a static zero point needs a format with zero points";
  }
  if (shared && !options.scale && (!in_rows || has_zeros)) {
    return "a scale for the tensor is computed only for symmetric int8 and float8_e4m3fn, and one "
           "for each index never, so a static scale is needed";
  }
  if (shared && !in_rows && format.scale_type != DType::f32) {
    return "static scales are float32";
  }
  if (format.outer_block && !options.scale && format.scale_type != DType::e4m3) {
    return "an outer scale is computed only above float8_e4m3fn scales, so a static one is needed";
  }
  if (format.outer_block && format.outer_block->rows != Block::kWhole && !in_prologue) {
    return "only NVFP4 is quantized with an outer scale per token";
  }
  if (options.upper_bound && (!in_rows || shared || format.element != DType::e4m3)) {
    return "an upper bound needs float8_e4m3fn per token, along the last axis";
  }
  if (options.power_of_two_scales && (shared || in_rows || format.scale_type != DType::f32)) {
    return "only float32 scales of blocks are rounded to powers of two";
  }
  return "";
}

void check_static_scale(float scale, std::string_view operation) {
  require(scale > 0 && std::isfinite(scale) && std::isfinite(1 / scale), operation,
          ": a static scale and its reciprocal must be finite and positive, got ", scale);
}

/// Where the outermost scale comes from.
struct ScaleSource {
  Scaling scaling = Scaling::computed;
  Given given = {};
};

ScaleSource scale_source(const QuantizedTensor& y, const QuantizeOptions& options,
                         std::string_view operation, Device device) {
  if (options.upper_bound) {
    require(*options.upper_bound > 0, operation, ": the upper bound must be positive, got ",
            *options.upper_bound);
    return {.scaling = Scaling::bounded, .given = {.value = *options.upper_bound}};
  }
  if (!options.scale) {
    const bool for_tensor = outermost_block(y.format.quantization).rows == Block::kWhole;
    return {.scaling = for_tensor ? Scaling::measured : Scaling::computed};
  }

  const StaticScale& scale = *options.scale;
  ScaleSource source = {.scaling = scale.reciprocal ? Scaling::multiplier : Scaling::divisor,
                        .given = {.zero_point = scale.zero_point}};
  if (const float* value = std::get_if<float>(&scale.value)) {
    check_static_scale(*value, operation);
    const float stored = scale.reciprocal ? 1 / *value : *value;
    require(
        y.outer_scales || y.scales.dtype() != DType::f16 || (stored >= 0x1p-14F && stored <= 65504),
        operation, ": a float16 scale must be 2^-14 to 65504, got ", stored);
    source.given.value = *value;
    return source;
  }
  const auto& values = std::get<Tensor>(scale.value);
  const Tensor& written = y.outer_scales ? *y.outer_scales : y.scales;
  check_array(values, std::string(operation) + ": the static scale", device, DType::f32,
              written.shape());
  const bool overwritten = values.data() == written.data() && values.elements() > 0;
  require(!overwritten || !scale.reciprocal, operation,
          ": a reciprocal scale must be apart from the output's scales, got both at ",
          values.data());
  source.given.pointer = static_cast<const float*>(values.data());
  if (device.is_host()) {
    for (const float value : std::span(source.given.pointer, values.elements())) {
      check_static_scale(value, operation);
    }
  }
  return source;
}

Clamp rounded_clamp(const Clamp& clamp, DType dtype, std::string_view operation) {
  require(clamp.low <= clamp.high, operation, ": a clamp needs low <= high, got ", clamp.low,
          " and ", clamp.high);
  return {.low = round_to(dtype, clamp.low), .high = round_to(dtype, clamp.high)};
}

/// The rows of an output, in which the axes from `first_row_axis` on are merged.
CheckedRows checked_output(const RowPass& pass, const Tensor& y, std::int64_t first_row_axis,
                           Device device) {
  const std::string what = std::string(pass.operation) + ": y";
  CheckedRows rows = CheckedRows::output(merge_axes(y, what, first_row_axis), what, device);
  for (const CheckedRows& other : pass.others) {
    require(!other.may_overlap(rows), what, " must not overlap the other tensors, got ", y.shape(),
            " at ", y.data(), " and ", other.tensor.shape(), " at ", other.tensor.data());
  }
  return rows;
}

/// An output may also have the axes of a row merged.
void check_output_shape(const RowPass& pass, const Shape& shape) {
  if (shape != pass.shape) {
    Shape merged(pass.shape.begin(), pass.shape.begin() + pass.first_row_axis);
    merged.push_back(pass.problem.columns);
    require(shape == merged, pass.operation, ": y must have the shape ", pass.shape, ", got ",
            shape);
  }
}

bool is_copy(const Prologue::Problem& problem) {
  return problem == Prologue::Problem{
                        .rows = problem.rows, .columns = problem.columns, .input = problem.input};
}

/// Runs the steps into scratch, and returns the plain pass over their result.
RowPass through_scratch(Context& context, const RowPass& pass, const Shape& shape) {
  const Device device = context.device();
  const DType dtype = pass.problem.input;
  std::byte* scratch =
      context.impl().scratch(Scratch::prologue, kMeasurementBytes + dense_bytes(dtype, shape));
  const Tensor values = Tensor::view(scratch + kMeasurementBytes, dtype, shape, {.device = device});
  pass.write(context, values);
  return RowPass::over(pass.operation, CheckedRows::input(values, pass.operation, device));
}

float* measurement_in(Context& context) {
  return reinterpret_cast<float*>(context.impl().scratch(Scratch::prologue, kMeasurementBytes));
}

/// A request to quantize that has been checked.
struct Target {
  const QuantizedTensor& y;
  Matrix codes;
  ScaleSource source;
  bool power_of_two_scales = false;
};

void quantize_in_prologue(Context& context, const RowPass& pass, const Target& target) {
  const QuantizedTensor& y = target.y;
  Prologue::Problem problem = pass.problem;
  problem.quantization = y.format.quantization;
  problem.scaling = target.source.scaling;
  problem.power_of_two_scales = target.power_of_two_scales;
  problem.scale_layout = y.format.scale_layout;
  problem.sums = y.sums ? std::optional(y.sums->dtype()) : std::nullopt;

  Prologue::Operands operands = pass.operands;
  operands.input.given = target.source.given;
  operands.output = target.codes;
  operands.scales = y.scales.data();
  operands.zeros = data_of<std::int32_t>(y.zeros);
  operands.outer_scales = data_of<float>(y.outer_scales);
  operands.sums = data_of<void>(y.sums);
  operands.largest = measurement_in(context);
  measure_and_run(context, problem, operands);
}

/// `pass` is a copy.
void quantize_in_blocks(Context& context, const RowPass& pass, const Target& target) {
  const QuantizedTensor& y = target.y;
  Given given = target.source.given;
  if (target.source.scaling == Scaling::measured) {
    Prologue::Operands operands = pass.operands;
    operands.largest = measurement_in(context);
    run<Prologue>(context, pass.problem.measurement(), operands);
    given.pointer = operands.largest;
  }
  const std::string what = std::string(pass.operation) + ": x";
  const Tensor values =
      merge_axes(pass.others.front().tensor, what, axis_of(y.format, y.codes.shape()));
  run<BlockQuantize>(context,
                     {.view = block_view(y, values.dtype()),
                      .scaling = target.source.scaling,
                      .power_of_two_scales = target.power_of_two_scales},
                     {.values = as_matrix(values, what),
                      .given = given,
                      .codes = target.codes,
                      .scales = y.scales.data(),
                      .outer_scale = data_of<float>(y.outer_scales)});
}

}  // namespace

RowPass RowPass::over(std::string_view operation, const CheckedRows& x) {
  const Tensor& tensor = x.tensor;
  return {.operation = operation,
          .shape = tensor.shape(),
          .first_row_axis = std::ssize(tensor.shape()) - 1,
          .problem = {.rows = {.count = x.count},
                      .columns = columns_of(tensor),
                      .input = tensor.dtype(),
                      .column_map = {.strided = x.column_bytes.has_value()}},
          .operands = {.input = {.values = x.matrix, .column_bytes = x.column_bytes.value_or(0)},
                       .output = {}},
          .others = {x}};
}

void RowPass::write(Context& context, const Tensor& y) const {
  require(y.dtype() == problem.input, operation, ": y must have the type of x, ", problem.input,
          ", got ", y.dtype());
  check_output_shape(*this, y.shape());
  Prologue::Operands complete = operands;
  complete.output = checked_output(*this, y, first_row_axis, context.device()).matrix;
  if (y.elements() > 0) {
    run<Prologue>(context, problem, complete);
  }
}

void RowPass::write(Context& context, const QuantizedTensor& y,
                    const QuantizeOptions& options) const {
  const Device device = context.device();
  const Shape& y_shape = y.codes.shape();
  check_output_shape(*this, y_shape);
  validate(y, operation, device);
  if (const std::string_view rule = broken_rule(y, options); !rule.empty()) {
    throw InvalidArgument(concat(operation, ": ", rule, ", got ",
                                 describe_activations(y.format.quantization), " along axis ",
                                 y.format.axis, " of ", y_shape));
  }

  // One scale for the tensor does not care where rows end.
  const Quantization& format = y.format.quantization;
  const bool in_prologue = prologue_has(y);
  const bool any_rows = in_prologue && format.block.rows == Block::kWhole && !y.sums;
  const std::int64_t row_axis = any_rows ? first_row_axis : axis_of(y.format, y_shape);
  const Target target = {.y = y,
                         .codes = checked_output(*this, y.codes, row_axis, device).matrix,
                         .source = scale_source(y, options, operation, device),
                         .power_of_two_scales = options.power_of_two_scales};
  RowPass pass = *this;
  if (options.clamp) {
    pass.problem.clamp = rounded_clamp(*options.clamp, problem.input, operation);
  }
  if (y.codes.elements() == 0) {
    return;
  }

  if (in_prologue ? row_axis != first_row_axis : !is_copy(pass.problem)) {
    pass = through_scratch(context, pass, y_shape);
  }
  if (in_prologue) {
    quantize_in_prologue(context, pass, target);
  } else {
    quantize_in_blocks(context, pass, target);
  }
}

BlockView block_view(const QuantizedTensor& tensor, DType values) {
  const Shape& shape = tensor.codes.shape();
  const auto axis = shape.begin() + axis_of(tensor.format, shape);
  return {.outer = product(shape.begin(), axis),
          .axis = *axis,
          .inner = product(axis + 1, shape.end()),
          .values = values,
          .quantization = tensor.format.quantization,
          .scale_layout = tensor.format.scale_layout};
}

}  // namespace narrowgauge
