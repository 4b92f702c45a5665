#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/generation/search.h"
#include "ops/sampling.h"

namespace narrowgauge {

/// Consecutive rows of logits, for consecutive tokens of one continuation.
struct Draws {
  /// How many tokens were generated before the first.
  std::int64_t first = 0;
  std::int64_t count = 1;
};

/// Picks tokens on the device, so that only their ids leave it. The noise of a pick depends on the
/// seed and on the token's place in its continuation, and so not on the batch or on who guessed it.
class Sampler {
 public:
  /// Picks among the first `vocabulary` logits, of up to `max_rows` rows.
  Sampler(const Job& job, std::int64_t vocabulary, std::int64_t max_rows, Preparation& preparation);

  /// A token for each row, or -1 if it has nothing to pick.
  [[nodiscard]] std::vector<std::int32_t> pick(const Tensor& logits, std::span<const Draws> draws);

 private:
  [[nodiscard]] Sampling::Problem problem(std::int64_t rows) const;

  const Job& job_;
  std::int64_t vocabulary_;
  Tensor picked_;
};

}  // namespace narrowgauge
