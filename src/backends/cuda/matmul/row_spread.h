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

  /// The most that they can need, however the rows fall.
  [[nodiscard]] std::int64_t most_tiles(int tile_rows) const;

 private:
  std::int64_t rows_;
  std::int64_t experts_;
  double all_experts_;
  double all_active_;
  double mean_;
  /// How far an expert's rows may be from the mean.
  double margin_;
  double active_experts_;
};

}  // namespace narrowgauge::cuda
