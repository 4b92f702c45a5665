#include "narrowgauge/operations.h"

#include <cmath>

#include "core/check.h"
#include "layers/quantized_tensor.h"
#include "layers/row_pass.h"
#include "layers/staging.h"

namespace narrowgauge {
namespace {

/// The parameters of a norm, which kernels read in aligned vectors.
class NormParameters {
 public:
  NormParameters(const Tensor& x, const NormOptions& options, Device device) : options_(options) {
    const std::optional<Tensor>& any = options.weight ? options.weight : options.bias;
    dtype_ = any ? any->dtype() : DType::f32;
    require(dtype_ == DType::f32 || dtype_ == x.dtype(),
            "norm: the weight and the bias must be float32 or of the type of x, ", x.dtype(),
            ", got ", dtype_);
    const Shape shape(x.shape().end() - options.axes, x.shape().end());
    if (options.weight) {
      check_array(*options.weight, "norm: the weight", device, dtype_, shape);
    }
    if (options.bias) {
      check_array(*options.bias, "norm: the bias", device, dtype_, shape);
    }
  }

  [[nodiscard]] DType dtype() const { return dtype_; }

  void place(Context& context, Input& input) const {
    input.norm_weight = aligned(context, options_.weight, 0);
    input.norm_bias = aligned(context, options_.bias, 1);
  }

 private:
  /// The vector itself, or a copy in one of two rows of scratch.
  [[nodiscard]] const void* aligned(Context& context, const std::optional<Tensor>& vector,
                                    int row) const {
    const Matrix source = {.data = data_of<std::byte>(vector)};
    if (!vector || source.is_aligned() || vector->elements() == 0) {
      return source.data;
    }
    const std::int64_t row_bytes = staged_row_bytes(dtype_, vector->elements());
    const Matrix copy = {.data = context.impl().scratch(Scratch::layer, 2 * row_bytes) +
                                 row * row_bytes};
    run<Prologue>(context, {.rows = {.count = 1}, .columns = vector->elements(), .input = dtype_},
                  {.input = {.values = source}, .output = copy});
    return copy.data;
  }

  const NormOptions& options_;
  DType dtype_ = DType::f32;
};

/// A tensor like `x`, with the axes of a row merged.
Tensor merged_like(const RowPass& pass, const Tensor& tensor, std::string_view what) {
  require(tensor.dtype() == pass.problem.input && tensor.shape() == pass.shape, what,
          " must be like x, ", pass.problem.input, " ", pass.shape, ", got ", tensor.dtype(), " ",
          tensor.shape());
  return merge_axes(tensor, what, pass.first_row_axis);
}

void add_residual(RowPass& pass, const NormOptions& options, Device device) {
  if (!options.residual) {
    require(!options.residual_sum, "norm: a residual sum needs a residual");
    return;
  }
  constexpr std::string_view kResidual = "norm: the residual";
  pass.others.push_back(
      CheckedRows::input(merged_like(pass, *options.residual, kResidual), kResidual, device));
  pass.problem.residual = true;
  pass.operands.input.residual = pass.others.back().matrix;
  if (!options.residual_sum) {
    return;
  }

  constexpr std::string_view kSum = "norm: the residual sum";
  const CheckedRows sum =
      CheckedRows::output(merged_like(pass, *options.residual_sum, kSum), kSum, device);
  for (const CheckedRows& addend : pass.others) {
    const bool same =
        addend.matrix.data == sum.matrix.data && addend.matrix.row_bytes == sum.matrix.row_bytes;
    require(same || !addend.may_overlap(sum), kSum,
            " must be x, the residual or apart from both, got ", pass.shape, " at ",
            sum.tensor.data(), " and at ", addend.tensor.data());
  }
  pass.operands.residual_sum = sum.matrix;
  pass.others.push_back(sum);
}

RowPass norm_pass(Context& context, const Tensor& x, const NormOptions& options) {
  constexpr std::string_view kWhat = "norm: x";
  const Device device = context.device();
  check_float(x.dtype(), kWhat);
  require(1 <= options.axes && options.axes <= std::ssize(x.shape()),
          "norm: cannot normalise over ", options.axes, " axes of the shape ", x.shape());
  require(std::isfinite(options.epsilon) && options.epsilon >= 0,
          "norm: epsilon must be finite and not negative, got ", options.epsilon);

  const std::int64_t first = std::ssize(x.shape()) - options.axes;
  RowPass pass =
      RowPass::over("norm", CheckedRows::input(merge_axes(x, kWhat, first), kWhat, device));
  pass.shape = x.shape();
  add_residual(pass, options, device);

  const NormParameters parameters(x, options, device);
  pass.problem.norm = Norm{.kind = options.kind,
                           .epsilon = options.epsilon,
                           .one_pass = options.kind == NormKind::layer && options.one_pass,
                           .parameters = parameters.dtype()};
  parameters.place(context, pass.operands.input);
  return pass;
}

RowPass gate_pass(const Context& context, const Tensor& x, Activation activation) {
  constexpr std::string_view kWhat = "gated_activation: x";
  check_float(x.dtype(), kWhat);
  RowPass pass = RowPass::over("gated_activation", CheckedRows::input(x, kWhat, context.device()));
  require(pass.problem.columns % 2 == 0, kWhat, " must have the shape [..., 2K], got ", x.shape());
  pass.problem.columns /= 2;
  pass.problem.gate = activation;
  pass.shape.back() = pass.problem.columns;
  return pass;
}

}  // namespace

void quantize(Context& context, const Tensor& x, const QuantizedTensor& y,
              const QuantizeOptions& options) {
  constexpr std::string_view kWhat = "quantize: x";
  check_float(x.dtype(), kWhat);
  RowPass::over("quantize", CheckedRows::strided_input(x, kWhat, context.device()))
      .write(context, y, options);
}

void dequantize(Context& context, const QuantizedTensor& x, const Tensor& y) {
  constexpr std::string_view kCodes = "dequantize: the codes";
  constexpr std::string_view kValues = "dequantize: y";
  const Device device = context.device();
  validate_input(x, "dequantize", device);
  check_float(y.dtype(), kValues);
  require(y.shape() == x.codes.shape(), kValues, " must have the shape of the codes, ",
          x.codes.shape(), ", got ", y.shape());

  const std::int64_t axis = axis_of(x.format, y.shape());
  const CheckedRows codes = CheckedRows::input(merge_axes(x.codes, kCodes, axis), kCodes, device);
  const CheckedRows values = CheckedRows::output(merge_axes(y, kValues, axis), kValues, device);
  require(!codes.may_overlap(values), kValues, " must not overlap the codes, got ", y.shape(),
          " at ", y.data(), " and at ", x.codes.data());
  run<BlockDequantize>(context, block_view(x, y.dtype()),
                       {.codes = codes.matrix,
                        .scales = x.scales.data(),
                        .zeros = data_of<std::int32_t>(x.zeros),
                        .outer_scales = data_of<float>(x.outer_scales),
                        .values = values.matrix});
}

void norm(Context& context, const Tensor& x, const Tensor& y, const NormOptions& options) {
  norm_pass(context, x, options).write(context, y);
}

void norm(Context& context, const Tensor& x, const QuantizedTensor& y, const NormOptions& options,
          const QuantizeOptions& quantize_options) {
  norm_pass(context, x, options).write(context, y, quantize_options);
}

void gated_activation(Context& context, const Tensor& x, const Tensor& y, Activation activation) {
  gate_pass(context, x, activation).write(context, y);
}

void gated_activation(Context& context, const Tensor& x, const QuantizedTensor& y,
                      Activation activation, const QuantizeOptions& quantize_options) {
  gate_pass(context, x, activation).write(context, y, quantize_options);
}

}  // namespace narrowgauge
