#pragma once

#include <cstdint>
#include <vector>

#include "ops/trial.h"

namespace narrowgauge::test {

/// What a `Route` reads: logits with a routing, and ids without.
struct RouteData {
  /// The order of `run`'s results. The first three have a row for each token.
  enum Result : std::uint8_t { kIds, kWeights, kSlotRows, kOffsets, kRowTokens, kRowExperts };

  Route::Problem problem;
  std::vector<float> logits = {};
  std::vector<float> selection_bias = {};
  std::vector<std::int32_t> ids = {};

  [[nodiscard]] Outputs run(Rig& rig, Spacing spacing = Spacing::dense) const;

  /// The same, from the reference.
  [[nodiscard]] Outputs expected() const;
};

/// The elements of a dense host tensor of i32.
[[nodiscard]] std::vector<std::int32_t> integers_of(const Tensor& tensor);

}  // namespace narrowgauge::test
