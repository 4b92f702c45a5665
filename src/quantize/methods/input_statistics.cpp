#include "quantize/methods/input_statistics.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "formats/limits.h"
#include "layers/dispatch.h"
#include "quantize/methods/device_arrays.h"

namespace narrowgauge {
namespace {

std::int64_t checked_columns(std::int64_t columns) {
  require(1 <= columns && columns <= kMaxExtent, "calibration: K must be 1 to 2^30, got ", columns);
  return columns;
}

}  // namespace

std::vector<float> ColumnSummary::largest_magnitudes() const {
  std::vector<float> largest(least.size());
  std::ranges::transform(least, greatest, largest.begin(),
                         [](float low, float high) { return std::max(high, -low); });
  return largest;
}

bool ColumnSummary::is_blank() const {
  return std::ranges::none_of(mean_squares, [](float square) { return std::isnormal(square); });
}

InputStatistics::InputStatistics(Context& context, std::int64_t columns, Detail detail)
    : context_(&context),
      detail_(detail),
      divisors_(checked_columns(columns), 1),
      measures_(device_zeros(context, {MeasureColumns::kMeasures, columns})) {}

void InputStatistics::add(const Tensor& inputs) {
  const std::int64_t k = columns();
  require(is_float(inputs.dtype()) && columns_of(inputs) == k,
          "calibration: the inputs must be floats [..., ", k, "], got ", inputs.dtype(), " ",
          inputs.shape());
  require(share_memory(inputs.device(), context_->device()), "calibration: the inputs must be on ",
          context_->device(), ", got ", inputs.device());
  require(is_element_aligned(inputs), "calibration: the inputs must be aligned to their elements");
  const std::int64_t rows = rows_of(inputs);
  if (rows == 0) {
    return;
  }

  const Matrix matrix = as_matrix(inputs, "calibration: the inputs");
  if (detail_ == Detail::hessian) {
    if (!products_) {
      products_ = device_zeros(*context_, {k, k});
    }
    run<AddProducts>(
        *context_, {.rows = k, .columns = k, .depth = rows, .dtype = inputs.dtype(), .upper = true},
        {.left = matrix, .right = matrix, .sums = corner_of(*products_)});
  }
  run<MeasureColumns>(*context_, {.rows = rows, .columns = k, .dtype = inputs.dtype()},
                      {.input = matrix, .measures = corner_of(measures_)});
  rows_ += rows;
}

void InputStatistics::divide_columns(std::span<const float> scales) {
  require(std::ssize(scales) == columns(), "calibration: there must be a scale for each of ",
          columns(), " columns, got ", scales.size());
  for (const float scale : scales) {
    require(std::isfinite(scale) && scale > 0,
            "calibration: the columns' scales must be finite and positive, got ", scale);
  }
  std::ranges::transform(divisors_, scales, divisors_.begin(), std::multiplies());
}

ColumnSummary InputStatistics::summary() const {
  const Tensor host = to_host(*context_, measures_);
  const Matrix measures = corner_of(host);
  const auto count = static_cast<float>(std::max<std::int64_t>(rows_, 1));

  ColumnSummary summary;
  summary.rows = rows_;
  for (std::int64_t column = 0; column < columns(); ++column) {
    const float divisor = divisors_[column];
    const auto measure = [&](MeasureColumns::Measure which) {
      return measures.row<float>(which)[column] / divisor;
    };
    // A finite sum of squares bounds every other statistic, the Hessian included.
    const float squares = measure(MeasureColumns::kSumOfSquares) / divisor;
    require(std::isfinite(squares), "calibration: the inputs must be finite, and so must the sum ",
            "of their squares, got ", squares, " in column ", column,
            "; if activations overflow float16, use bfloat16 or float32");
    summary.mean_magnitudes.push_back(measure(MeasureColumns::kSumOfMagnitudes) / count);
    summary.mean_squares.push_back(squares / count);
    summary.least.push_back(measure(MeasureColumns::kLeast));
    summary.greatest.push_back(measure(MeasureColumns::kGreatest));
  }
  return summary;
}

Tensor InputStatistics::hessian(const std::vector<std::int32_t>& order, float damping,
                                std::optional<std::int64_t> width) const {
  require(products_.has_value(), "calibration: no Hessian has been gathered");
  const GatherSymmetric::Problem problem = {
      .size = std::ssize(order), .width = width.value_or(std::ssize(order)), .damping = damping};
  std::vector<float> factors;
  for (const float divisor : divisors_) {
    factors.push_back(1 / (divisor * std::sqrt(static_cast<float>(rows_))));
  }

  const Tensor device_order = to_device(*context_, order);
  const Tensor device_factors = to_device(*context_, factors);
  Tensor result = context_->allocate(DType::f32, {problem.size, problem.width});
  run<GatherSymmetric>(*context_, problem,
                       {.upper = corner_of(products_.value()),
                        .order = elements_of<std::int32_t>(device_order),
                        .factors = elements_of<float>(device_factors),
                        .output = corner_of(result)});
  context_->synchronize();
  return result;
}

}  // namespace narrowgauge
