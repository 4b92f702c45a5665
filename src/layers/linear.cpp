#include "narrowgauge/linear.h"

#include <algorithm>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/linear_impl.h"
#include "layers/quantized_tensor.h"

namespace narrowgauge {
namespace {

void check_columns(const Tensor& tensor, std::string_view what, std::int64_t columns) {
  require(!tensor.shape().empty() && tensor.shape().back() == columns, what,
          " must have the shape [..., ", columns, "], got ", tensor.shape());
}

void check_output_type(DType dtype, std::string_view what) {
  if (dtype != DType::i32) {
    check_float(dtype, what);
  }
}

Matrix checked_output(const Linear& layer, const CheckedRows& input, const Tensor& y) {
  check_output_type(y.dtype(), "Linear: y");
  check_columns(y, "Linear: y", layer.out_features());
  const Tensor& x = input.tensor;
  require(
      std::equal(x.shape().begin(), x.shape().end() - 1, y.shape().begin(), y.shape().end() - 1),
      "Linear: x and y must agree in all axes but the last, got ", x.shape(), " and ", y.shape());
  const CheckedRows output = CheckedRows::output(y, "Linear: y", layer.device());
  require(!input.may_overlap(output), "Linear: x and y must not overlap, got ", x.shape(), " at ",
          x.data(), " and ", y.shape(), " at ", y.data());
  return output.matrix;
}

/// Without what a product can take either way: how scales were found, which float type they have,
/// and whether tokens share one.
Quantization essentials(Quantization quantization) {
  quantization.scale_rule = {};
  if (is_float(quantization.scale_type)) {
    quantization.scale_type = DType::f32;
  }
  Block& outermost = quantization.outer_block ? *quantization.outer_block : quantization.block;
  if (outermost.columns == Block::kWhole) {
    outermost.rows = 1;
  }
  return quantization;
}

void check_form(const QuantizedTensor& x, const Projection& projection) {
  const std::optional<InputForm> form = projection.input_form();
  const Quantization& given = x.format.quantization;
  require(projection.input_ranks() == nullptr,
          "Linear: with input ranks x must be float32, float16 or bfloat16, but it is quantized");
  if (!form) {
    throw InvalidArgument(concat("Linear: x must be float32, float16 or bfloat16, since ",
                                 projection.spec().scheme.activations
                                     ? "the weight reorders or multiplies its input"
                                     : "the scheme leaves activations unquantized",
                                 ", got ", describe_activations(given)));
  }
  const Quantization& wanted = form->format.quantization;
  if (essentials(given) != essentials(wanted)) {
    throw InvalidArgument(concat("Linear: a quantized x must be ", describe_activations(wanted),
                                 ", got ", describe_activations(given)));
  }
  require(
      x.sums || !form->needs_sums,
      "Linear: a quantized x needs its row sums, which the weight's offsets multiply, got none");
  const Shape& shape = x.codes.shape();
  require(axis_of(x.format, shape) == std::ssize(shape) - 1,
          "Linear: x must be quantized along its last axis, got axis ", x.format.axis, " of ",
          shape);
}

ProjectionOptions projection_options(const LinearOptions& options) {
  ProjectionOptions projection = {.bias = options.bias,
                                  .kernel = options.kernel,
                                  .math = options.math,
                                  .allocator = options.allocator};
  if (options.input_ranks) {
    projection.split = InputSplit{.ranks = options.input_ranks};
  }
  return projection;
}

}  // namespace

Linear::Linear(const QuantizedWeight& weight, Device device, const LinearOptions& options)
    : impl_(std::make_shared<const Impl>(
          Impl{Projection(weight, device, projection_options(options))})) {}

Device Linear::device() const {
  return impl_->projection.device();
}

std::int64_t Linear::out_features() const {
  return impl_->projection.spec().n;
}

std::int64_t Linear::in_features() const {
  return impl_->projection.spec().k;
}

QuantizedWeight Linear::weight() const {
  return impl_->projection.unpack();
}

void Linear::forward(Context& context, const Tensor& x, const Tensor& y,
                     std::span<const AdapterRun> adapters) const {
  check_float(x.dtype(), "Linear: x");
  check_columns(x, "Linear: x", in_features());
  const CheckedRows input = CheckedRows::strided_input(x, "Linear: x", device());
  const Matrix output = checked_output(*this, input, y);
  check_adapters(*this, adapters, input.count, y.dtype());
  const CallShape shape = {.rows = {.count = input.count},
                           .input = x.dtype(),
                           .output = y.dtype(),
                           .strided = input.column_bytes.has_value()};
  const CallOperands operands = {
      .input = input.matrix, .column_bytes = input.column_bytes.value_or(0), .output = output};
  impl_->projection.forward(context, shape, operands);
  apply_adapters(context, adapters, shape, operands);
}

std::optional<InputForm> Linear::input_form() const {
  return impl_->projection.input_form();
}

void Linear::forward(Context& context, const QuantizedTensor& x, const Tensor& y,
                     std::span<const AdapterRun> adapters) const {
  check_columns(x.codes, "Linear: x", in_features());
  validate_input(x, "Linear", device());
  check_form(x, impl_->projection);
  const CheckedRows codes = CheckedRows::input(x.codes, "Linear: the codes of x", device());
  const Matrix output = checked_output(*this, codes, y);
  check_adapters(*this, adapters, codes.count, y.dtype());
  impl_->projection.forward(context, x, y.dtype(), output);
  apply_adapters(context, adapters, x, y.dtype(), output);
}

void Linear::prepare(Context& context, std::int64_t max_rows, DType dtype,
                     std::optional<DType> output_dtype) const {
  const DType output = output_dtype.value_or(dtype);
  check_float(dtype, "prepare: the type of x");
  check_output_type(output, "prepare: the type of y");
  require(context.device() == device(), "prepare: the layer was built for ", device(),
          ", but the context is on ", context.device());
  Preparation preparation(context.impl().hardware());
  impl_->projection.prepare(preparation,
                            {.rows = {.count = max_rows}, .input = dtype, .output = output});
  preparation.finish(context);
}

KernelChoice Linear::explain(Context& context, std::int64_t rows, DType dtype) const {
  check_float(dtype, "explain: the type of x and y");
  require(1 <= rows && rows <= kMaxExtent, "explain: needs 1 to 2^30 rows, got ", rows);
  require(context.device() == device(), "explain: the layer was built for ", device(),
          ", but the context is on ", context.device());
  return impl_->projection.explain({.rows = {.count = rows}, .input = dtype, .output = dtype},
                                   context.impl().hardware());
}

KernelChoice explain(const LinearProblem& problem, const Hardware& hardware) {
  check_float(problem.dtype, "explain: the type of x and y");
  require(1 <= problem.rows && problem.rows <= kMaxExtent && problem.out_features >= 1,
          "explain: needs 1 to 2^30 rows and at least one output feature, got ", problem.rows,
          " and ", problem.out_features);
  require(hardware.processors >= 1, "explain: the hardware needs at least one processor, got ",
          hardware.processors);
  const Scheme& scheme = problem.scheme;
  const WeightSpec weight = {.scheme = scheme,
                             .element = scheme.weights ? scheme.weights->element : problem.dtype,
                             .n = problem.out_features,
                             .k = problem.in_features};
  validate(weight);
  const Matrix dense_input = {.row_bytes = bytes_of(problem.dtype, weight.k)};
  return choose<Matmul>({.rows = {.count = problem.rows},
                         .weight = packed_spec(weight, problem.math),
                         .input = problem.dtype,
                         .input_aligned = dense_input.is_aligned(),
                         .output = problem.dtype,
                         .math = problem.math},
                        hardware);
}

}  // namespace narrowgauge
