#pragma once

#include <optional>
#include <span>

#include "formats/weight_spec.h"

namespace narrowgauge {

/// A weight, and what it is to become.
struct WeightJob {
  /// `[N, K]` of any float type, on the host.
  Tensor weight;
  /// Must quantize its weights.
  Scheme scheme;
  /// If the scheme has one outer scale for the tensor, this is used in place of the weight's own.
  std::optional<float> outer_scale = {};
};

/// Of the result. Throws unless the job is valid.
[[nodiscard]] WeightSpec spec_of(const WeightJob& job);

/// The same check, and that the weight reads so many inputs.
void require_columns(const WeightJob& job, std::int64_t columns);

/// The outer scale of the whole tensor, given or measured, if the scheme has one.
[[nodiscard]] std::optional<float> tensor_scale_of(const WeightJob& job);

/// Gives one outer scale to those jobs that have one for the tensor and the first such job's
/// format. Engines that fuse q, k and v, or gate and up, keep only one.
void share_outer_scale(std::span<WeightJob> jobs);

}  // namespace narrowgauge
