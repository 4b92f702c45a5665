#include "narrowgauge/linear.h"

#include <algorithm>
#include <cstdlib>

#include "core/check.h"
#include "formats/limits.h"
#include "layers/projection.h"

namespace narrowgauge {
namespace {

void check_float(DType dtype, std::string_view what) {
  require(is_float(dtype), what, " must be float32, float16 or bfloat16, got ", dtype);
}

/// The rows of an argument of `forward`.
struct CheckedRows {
  Matrix matrix;
  std::int64_t count = 0;
  /// The bytes of a row that belong to the tensor.
  std::int64_t width = 0;

  CheckedRows(const Tensor& tensor, std::string_view what, std::int64_t columns, Device device) {
    check_float(tensor.dtype(), what);
    require(!tensor.shape().empty() && tensor.shape().back() == columns, what,
            " must have the shape [..., ", columns, "], got ", tensor.shape());
    require(share_memory(tensor.device(), device), what, " must be on the layer's device, ", device,
            ", got ", tensor.device());
    require(is_element_aligned(tensor), what, " must be aligned to the size of a ", tensor.dtype(),
            ", got the address ", tensor.data());
    matrix = as_matrix(tensor, what);
    count = rows_of(tensor);
    width = bytes_of(tensor.dtype(), columns);
    require(count <= kMaxExtent, what, " may have at most 2^30 rows, got ", count);
  }

  [[nodiscard]] std::intptr_t lowest() const {
    return reinterpret_cast<std::intptr_t>(matrix.row(matrix.row_bytes < 0 ? count - 1 : 0));
  }

  [[nodiscard]] std::intptr_t end() const {
    return lowest() + (count - 1) * std::abs(matrix.row_bytes) + width;
  }
};

/// Exact for separate buffers and for columns of one buffer; otherwise it errs towards yes.
bool may_overlap(const CheckedRows& x, const CheckedRows& y) {
  if (y.count == 0 || y.width == 0 || x.end() <= y.lowest() || y.end() <= x.lowest()) {
    return false;
  }
  const std::int64_t distance = y.matrix.row_bytes;
  if (std::abs(x.matrix.row_bytes) != distance) {
    return true;
  }
  const std::int64_t shift = ((y.lowest() - x.lowest()) % distance + distance) % distance;
  return shift < x.width || shift + y.width > distance;
}

}  // namespace

struct Linear::Impl {
  Projection projection;
};

Linear::Linear(const QuantizedWeight& weight, Device device, const LinearOptions& options)
    : impl_(std::make_shared<const Impl>(
          Impl{Projection(weight, device, {.bias = options.bias, .kernel = options.kernel})})) {}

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

void Linear::forward(Context& context, const Tensor& x, const Tensor& y) const {
  const CheckedRows input(x, "Linear: x", in_features(), device());
  const CheckedRows output(y, "Linear: y", out_features(), device());
  require(
      std::equal(x.shape().begin(), x.shape().end() - 1, y.shape().begin(), y.shape().end() - 1),
      "Linear: x and y must agree in all axes but the last, got ", x.shape(), " and ", y.shape());
  require(output.matrix.row_bytes >= output.width,
          "Linear: the rows of y must follow one another without overlap, got shape ", y.shape(),
          " with strides ", y.strides());
  require(!may_overlap(input, output), "Linear: x and y must not overlap, got ", x.shape(), " at ",
          x.data(), " and ", y.shape(), " at ", y.data());

  impl_->projection.forward(
      context, {.rows = {.count = input.count}, .input = x.dtype(), .output = y.dtype()},
      {.input = input.matrix, .output = output.matrix});
}

void Linear::prepare(Context& context, std::int64_t max_rows, DType dtype) const {
  check_float(dtype, "prepare: the type of x and y");
  require(context.device() == device(), "prepare: the layer was built for ", device(),
          ", but the context is on ", context.device());
  Preparation preparation(context.impl().hardware());
  impl_->projection.prepare(preparation,
                            {.rows = {.count = max_rows}, .input = dtype, .output = dtype});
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
                         .weight = weight,
                         .input = problem.dtype,
                         .input_aligned = dense_input.is_aligned(),
                         .output = problem.dtype},
                        hardware);
}

}  // namespace narrowgauge
