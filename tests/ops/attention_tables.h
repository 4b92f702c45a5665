#pragma once

#include <cstdint>
#include <vector>

#include "ops/rig.h"
#include "support/data.h"

namespace narrowgauge::test {

/// Seeded tables for the options of a case's `Score` and `Mask`.
struct AttentionTables {
  explicit AttentionTables(const AttentionCase& entry);

  [[nodiscard]] ScoreTables place_score(Rig& rig) const;
  [[nodiscard]] MaskTables place_mask(Rig& rig) const;

  /// Rows of equal length, which are packed only when they are placed.
  using Flags = std::vector<std::vector<bool>>;

  std::vector<float> bias;
  std::int64_t reach = 0;
  std::vector<float> sinks;
  std::vector<std::int32_t> prefix_lengths;
  Flags padding;
  Flags custom;
  std::vector<std::int32_t> depths;

 private:
  /// Of the next sequence. Every other token sees its ancestors, and the rest any that they may.
  void add_tree(Random& random, std::int32_t tokens);
};

}  // namespace narrowgauge::test
