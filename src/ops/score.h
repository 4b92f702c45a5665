#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace narrowgauge {

/// What becomes of the dot product of query i of head h and key j, on its way to the softmax. Both
/// indices count from the start of the sequence.
struct Score {
  /// Each reads `ScoreTables::bias` in its own way.
  enum class Bias : std::uint8_t {
    none,
    /// `bias[h] x (j - i)`.
    alibi,
    /// `bias[h][reach + clamp(j - i, -reach, reach)]`, in rows of `2 reach + 1`.
    by_distance,
    /// `bias[h][i][j]`, in squares of side `reach`, which no sequence may outgrow.
    by_pair,
  };

  /// Multiplies it; positive.
  float scale = 1;
  /// So does max(1, ln(i + 1) / ln(logn_length)); 2 or more.
  std::optional<std::int64_t> logn_length = {};
  /// Then x becomes softcap x tanh(x / softcap).
  std::optional<float> softcap = {};
  /// Then this is added.
  Bias bias = Bias::none;
  /// Whether the softmax has one more score for each head, which has no value.
  bool learned_sinks = false;

  /// All that multiplies the dot products of the query with this index.
  [[nodiscard]] double scale_at(std::int64_t index) const {
    if (!logn_length) {
      return scale;
    }
    return scale * std::max(1.0, std::log(index + 1) / std::log(*logn_length));
  }

  bool operator==(const Score&) const = default;
};

/// What a `Score` reads, in device memory.
struct ScoreTables {
  /// Fewer than 2^31 numbers.
  const float* bias = nullptr;
  std::int64_t reach = 0;
  /// `[query heads]`, neither scaled nor capped.
  const float* sinks = nullptr;
};

}  // namespace narrowgauge
