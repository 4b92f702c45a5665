#include "backends/cuda/matmul/row_spread.h"

#include <algorithm>
#include <cmath>

namespace narrowgauge::cuda {
namespace {

/// How many standard deviations the busiest expert's rows lie above the mean.
constexpr double kBusiestMargin = 2.5;

/// Counts within so many are taken as equally likely. Chance alone would make it √3, but real
/// routers are less even.
constexpr double kLikelyMargin = 2;

double expected_active(std::int64_t rows, double experts) {
  const double idle_share = std::pow(1 - 1 / experts, static_cast<double>(rows));
  return std::max(1.0, experts * (1 - idle_share));
}

/// The integral of ceil from 0 to x.
double area_under_ceiling(double x) {
  const double whole = std::floor(x);
  return (whole + 1) * (x - whole / 2);
}

/// Over a range whose numbers are equally likely.
double mean_ceiling(double least, double most) {
  constexpr double kNarrowest = 1e-6;
  if (most - least < kNarrowest) {
    return std::ceil(least);
  }
  return (area_under_ceiling(most) - area_under_ceiling(least)) / (most - least);
}

}  // namespace

RowSpread::RowSpread(const Rows& rows)
    : rows_(rows.count),
      experts_(std::max<std::int64_t>(rows.experts, 1)),
      all_experts_(static_cast<double>(experts_ + rows.other_experts)),
      all_active_(expected_active(rows_, all_experts_)),
      mean_(static_cast<double>(rows_) / all_active_),
      deviation_(std::sqrt(mean_ * (1 - 1 / all_experts_))),
      active_experts_(std::max(1.0, all_active_ * (static_cast<double>(experts_) / all_experts_))) {
}

std::int64_t RowSpread::typical_rows() const {
  return std::llround(mean_);
}

std::int64_t RowSpread::busiest_rows() const {
  return std::min<std::int64_t>(std::llround(mean_ + kBusiestMargin * deviation_), rows_);
}

double RowSpread::expected_tiles(int tile_rows) const {
  const double margin = kLikelyMargin * deviation_;
  const double each =
      mean_ceiling(std::max(mean_ - margin, 0.0) / tile_rows, (mean_ + margin) / tile_rows);
  return std::min(active_experts_ * each, static_cast<double>(most_tiles(tile_rows)));
}

double RowSpread::expected_waves(int tile_rows, std::int64_t blocks, int processors) const {
  const double tiles = expected_tiles(tile_rows);
  // Each expert needs one tile more with this chance. Their sum is taken as uniform, over √3 of its
  // standard deviations to either side, which gives it the same variance.
  const double chance = std::fmod(tiles / active_experts_, 1);
  const double margin = std::sqrt(3 * active_experts_ * chance * (1 - chance));
  const double least = std::max(tiles - margin, 1.0);
  const double most = std::min(tiles + margin, static_cast<double>(most_tiles(tile_rows)));
  const auto waves = [&](double count) { return count * static_cast<double>(blocks) / processors; };
  return mean_ceiling(waves(least), waves(most));
}

std::int64_t RowSpread::most_tiles(int tile_rows) const {
  const std::int64_t begun = std::min(rows_, experts_);
  return begun + (rows_ - begun) / tile_rows;
}

}  // namespace narrowgauge::cuda
