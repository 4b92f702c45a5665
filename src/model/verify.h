#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "narrowgauge/model.h"

namespace narrowgauge {

struct Deviation {
  /// For one token: the difference's length, relative to that of what the layer adds to its input.
  /// It is infinite if either result is not finite.
  double error = 0;
  double tolerance = 0;

  [[nodiscard]] bool is_excessive() const { return error > tolerance; }
};

/// How far one layer of a model is from the reference, when both are given the same input.
struct LayerCheck {
  /// "embedding", "block N attention", "block N mlp" or "head".
  std::string name;
  /// Of the median token, which shows a small fault in all of them.
  Deviation median;
  /// Of `worst_token`, which shows a large fault in one.
  Deviation worst;
  std::int64_t worst_token = 0;
  /// If not, the activations' type has overflowed, and no later layer can be checked.
  bool reference_is_finite = true;

  [[nodiscard]] bool diverges() const { return median.is_excessive() || worst.is_excessive(); }
};

/// Runs `tokens` random tokens through each layer of `model`, and through the same layer as the
/// reference back end builds it from `folder` and `options`. One block of those exists at a time.
[[nodiscard]] std::vector<LayerCheck> verify_model(const Model& model,
                                                   const std::filesystem::path& folder,
                                                   const LoadOptions& options, std::int64_t tokens);

}  // namespace narrowgauge
