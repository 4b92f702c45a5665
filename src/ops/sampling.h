#pragma once

#include <cstdint>
#include <string_view>

#include "core/matrix.h"

namespace narrowgauge {

/// Picks one token from each row of fp32 logits. NaN counts as minus infinity.
///
/// At temperature 0 it is the largest logit. Otherwise, with z = logit / temperature:
///  1. top-k keeps the tokens whose logit is at least the k-th largest;
///  2. top-p keeps, of those, each token for which the strictly larger ones hold less than `top_p`
///     of the kept softmax mass;
///  3. the pick is the kept token with the largest z - log(-log(u)), which draws from their softmax
///     with no sort and no running sum. For token i of row r,
///       u = ((mix(mix(mix(seed) + draw + r) + i) >> 41) + 0.5) / 2^23,
///     where `mix` is one step of SplitMix64, increment included.
/// Ties go to the lowest id. A row with no logit above minus infinity has no pick, and gets -1.
struct Sampling {
  static constexpr std::string_view kName = "sampling";

  struct Problem {
    std::int64_t rows = 0;
    std::int64_t vocabulary = 0;
    float temperature = 0;
    /// 0 keeps all.
    std::int64_t top_k = 0;
    float top_p = 1;

    [[nodiscard]] bool empty() const { return rows == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    Matrix logits;
    std::uint64_t seed = 0;
    /// How many rows were sampled with this seed before.
    std::uint64_t draw = 0;
    /// `[rows]`
    std::int32_t* tokens = nullptr;
  };
};

}  // namespace narrowgauge
