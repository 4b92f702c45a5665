#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "model/sweep.h"

namespace narrowgauge {

struct OwnText {
  std::int64_t samples = 128;
  /// Of each.
  std::int64_t length = 512;
  /// What the tokenizer puts before every text.
  std::vector<std::int32_t> start = {};
};

/// Loads the whole model and samples from it, after one random token in each sequence. Stop tokens
/// do not end those. Throws if the model does not fit in its device's memory.
[[nodiscard]] TokenSequences write_own_text(
    const DecoderPlan& plan, const WeightSource& source, Context& context, const OwnText& wanted,
    const std::function<void(std::int64_t done, std::int64_t total)>& progress);

}  // namespace narrowgauge
