#pragma once

#include <map>
#include <span>
#include <vector>

#include "quantize/sites.h"

namespace narrowgauge {

/// The factors that have been moved between a block's tensors, which leave its function as it was.
/// Weights get them only as they are read, so a mixture's experts are never all in memory.
class Rescaling {
 public:
  /// Changed norms and biases go to `tensors`. Both outlive it.
  Rescaling(const WeightSource& source, NamedTensors& tensors)
      : source_(source), tensors_(tensors) {}

  /// Divides a site's columns by about these scales, in its norm or its producer, and has the
  /// readers make up for it.
  void apply(const Site& site, std::vector<float> scales);

  // Each is empty if there are none.
  [[nodiscard]] std::span<const float> column_scales(const Module& module) const;
  [[nodiscard]] std::span<const float> row_divisors(const Module& module) const;

  /// Its weight, as floats `[N, K]`.
  [[nodiscard]] Tensor values(const Module& module) const;

 private:
  using Factors = std::map<SourceModule, std::vector<float>>;

  /// Adjusts the scales to what the norm's stored type can hold.
  void fold(const NormPlan& norm, std::vector<float>& scales);
  void fold(const Producer& producer, std::span<const float> scales);
  void divide(const TensorRequest& vector, std::span<const float> divisors);

  const WeightSource& source_;
  NamedTensors& tensors_;
  Factors column_scales_;
  Factors row_divisors_;
};

}  // namespace narrowgauge
