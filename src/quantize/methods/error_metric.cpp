#include "quantize/methods/error_metric.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ops/weight_rounding.h"
#include "quantize/methods/device_arrays.h"

namespace narrowgauge {

ErrorMetric::ErrorMetric(Context& context, std::vector<float> importances)
    : ErrorMetric(context, std::move(importances), 1) {}

ErrorMetric::ErrorMetric(Context& context, std::vector<float> values, std::int64_t width)
    : context_(&context),
      width_(width),
      values_(std::move(values)),
      device_values_(to_device(context, values_)) {}

ErrorMetric ErrorMetric::of(const InputStatistics& inputs) {
  constexpr std::int64_t kWidth = ScoreRounding::kMetricWidth;
  // An input that calibration left at zero must still count for something.
  constexpr float kLeastShare = 0.01F;

  Context& context = inputs.context();
  const ColumnSummary summary = inputs.summary();
  if (summary.is_blank()) {
    return {context, std::vector<float>(inputs.columns(), 1)};
  }
  const float damping =
      damping_share(kLeastShare, summary.rows, kWidth) * typical_of(summary.mean_squares);
  if (inputs.detail() == InputStatistics::Detail::columns) {
    std::vector<float> importances = summary.mean_squares;
    for (float& importance : importances) {
      importance += damping;
    }
    return {context, std::move(importances)};
  }

  std::vector<std::int32_t> order(inputs.columns());
  std::iota(order.begin(), order.end(), 0);
  const Tensor blocks = to_host(context, inputs.hessian(order, damping, kWidth));
  const auto* values = elements_of<const float>(blocks);
  return {context, {values, values + blocks.elements()}, kWidth};
}

ErrorMetric ErrorMetric::divided_by(std::span<const float> scales) const {
  const std::int64_t inputs = std::ssize(scales);
  std::vector<float> values = values_;
  for (std::int64_t row = 0; row < inputs; ++row) {
    const std::int64_t first = row - row % width_;
    for (std::int64_t column = 0; column < std::min(width_, inputs - first); ++column) {
      values[row * width_ + column] /= scales[row] * scales[first + column];
    }
  }
  return {*context_, std::move(values), width_};
}

const float* ErrorMetric::on_device() const {
  return elements_of<float>(device_values_);
}

float damping_share(float least, std::int64_t rows, std::int64_t columns) {
  constexpr float kShareOfASquareSample = 0.1F;
  const float scarcity = static_cast<float>(columns) / static_cast<float>(rows);
  return std::max(least, std::min(kShareOfASquareSample * scarcity, 1.0F));
}

float typical_of(std::vector<float> values) {
  std::erase_if(values, [](float value) { return value <= 0; });
  if (values.empty()) {
    return 1;
  }
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace narrowgauge
