#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/methods/input_statistics.h"

namespace narrowgauge {

/// How much an error in the weights counts: the diagonal or the diagonal blocks of a Hessian, as
/// `ScoreRounding` takes them.
class ErrorMetric {
 public:
  /// With a factor on each input's squared error.
  ErrorMetric(Context& context, std::vector<float> importances);

  /// As much as the statistics tell. If they are blank, all inputs count alike.
  [[nodiscard]] static ErrorMetric of(const InputStatistics& inputs);

  /// For the same inputs, each divided by its scale.
  [[nodiscard]] ErrorMetric divided_by(std::span<const float> scales) const;

  [[nodiscard]] Context& context() const { return *context_; }
  [[nodiscard]] bool is_correlated() const { return width_ > 1; }
  [[nodiscard]] const float* on_device() const;

 private:
  ErrorMetric(Context& context, std::vector<float> values, std::int64_t width);

  Context* context_;
  std::int64_t width_;
  std::vector<float> values_;
  Tensor device_values_;
};

/// The share of a typical diagonal element to add to a Hessian that `rows` inputs gave. With few
/// of them it is mostly noise, which a method must not fit.
[[nodiscard]] float damping_share(float least, std::int64_t rows, std::int64_t columns);

/// The median of the positive values, which a few huge channels do not move; 1 if there is none.
[[nodiscard]] float typical_of(std::vector<float> values);

}  // namespace narrowgauge
