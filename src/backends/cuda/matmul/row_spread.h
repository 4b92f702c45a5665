#pragma once

#include <cstdint>

#include "ops/prologue.h"

namespace narrowgauge::cuda {

/// What the host can tell of how a product's rows fall to experts, which only the device knows. It
/// expects each row to pick an expert at random. A dense product has one expert.
class RowSpread {
 public:
  explicit RowSpread(const Rows& rows);

  /// How many of its own experts have rows.
  [[nodiscard]] double active_experts() const { return active_experts_; }

  /// The rows of an average one among those, and of the busiest.
  [[nodiscard]] std::int64_t typical_rows() const;
  [[nodiscard]] std::int64_t busiest_rows() const;

  /// The tiles of so many rows that all experts need together.
  [[nodiscard]] double expected_tiles(int tile_rows) const;

  /// The waves in which those run, if each is so many thread blocks. A last wave counts in part if
  /// it depends on how many tiles each expert needs. The number of active experts is taken as sure.
  [[nodiscard]] double expected_waves(int tile_rows, std::int64_t blocks, int processors) const;

  /// The most tiles that they can need, however the rows fall.
  [[nodiscard]] std::int64_t most_tiles(int tile_rows) const;

 private:
  std::int64_t rows_;
  std::int64_t experts_;
  double all_experts_;
  double all_active_;
  double mean_;
  /// The standard deviation of an expert's rows.
  double deviation_;
  double active_experts_;
};

}  // namespace narrowgauge::cuda
