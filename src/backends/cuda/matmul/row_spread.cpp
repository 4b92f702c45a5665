#include "backends/cuda/matmul/row_spread.h"

#include <algorithm>
#include <cmath>

namespace narrowgauge::cuda {
namespace {

/// In standard deviations.
constexpr double kMargin = 2.5;

double expected_active(std::int64_t rows, double experts) {
  const double idle_share = std::pow(1 - 1 / experts, static_cast<double>(rows));
  return std::max(1.0, experts * (1 - idle_share));
}

/// The integral of ceil from 0 to x.
double area_under_ceiling(double x) {
  const double whole = std::floor(x);
  return (whole + 1) * (x - whole / 2);
}

}  // namespace

RowSpread::RowSpread(const Rows& rows)
    : rows_(rows.count),
      experts_(std::max<std::int64_t>(rows.experts, 1)),
      all_experts_(static_cast<double>(experts_ + rows.other_experts)),
      all_active_(expected_active(rows_, all_experts_)),
      mean_(static_cast<double>(rows_) / all_active_),
      margin_(kMargin * std::sqrt(mean_ * (1 - 1 / all_experts_))),
      active_experts_(std::max(1.0, all_active_ * (static_cast<double>(experts_) / all_experts_))) {
}

std::int64_t RowSpread::typical_rows() const {
  return std::llround(mean_);
}

std::int64_t RowSpread::busiest_rows() const {
  return std::min<std::int64_t>(std::llround(mean_ + margin_), rows_);
}

/// Takes all counts within the margin as equally likely, since real routers are less even than
/// chance.
double RowSpread::expected_tiles(int tile_rows) const {
  if (all_experts_ == 1) {
    return static_cast<double>(most_tiles(tile_rows));
  }
  const double least = std::max(mean_ - margin_, 0.0) / tile_rows;
  const double most = (mean_ + margin_) / tile_rows;
  const double each = (area_under_ceiling(most) - area_under_ceiling(least)) / (most - least);
  return std::min(active_experts_ * each, static_cast<double>(most_tiles(tile_rows)));
}

std::int64_t RowSpread::most_tiles(int tile_rows) const {
  const std::int64_t begun = std::min(rows_, experts_);
  return begun + (rows_ - begun) / tile_rows;
}

}  // namespace narrowgauge::cuda
