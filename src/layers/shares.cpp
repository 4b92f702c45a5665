#include "layers/shares.h"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

/// Rows of so many features are aligned in any type, and fill the kernels' tiles.
constexpr std::int64_t kFastUnit = 32;

std::int64_t unit_of(const std::optional<Quantization>& format) {
  return format && format->block.columns != Block::kWhole ? format->block.columns : 1;
}

}  // namespace

std::vector<Interval> shares_of(std::int64_t extent, std::int64_t unit, std::int64_t ranks,
                                std::string_view what) {
  const std::int64_t units = ceil_div(extent, unit);
  require(1 <= ranks && ranks <= units, what, ": cannot split ", extent,
          unit > 1 ? concat(" in whole groups of ", unit) : "", " among ", ranks, " ranks");
  std::vector<Interval> shares;
  std::int64_t first = 0;
  for (std::int64_t rank = 0; rank < ranks; ++rank) {
    const std::int64_t own_units = units / ranks + (rank < units % ranks ? 1 : 0);
    shares.push_back({first, std::min(own_units * unit, extent - first)});
    first = shares.back().end();
  }
  return shares;
}

Heads HeadShare::of(Heads whole) const {
  whole.query = query.count;
  whole.key_value = key_value.count;
  return whole;
}

std::vector<HeadShare> head_shares(const Heads& heads, std::int64_t ranks, std::string_view what) {
  require(1 <= ranks && ranks <= heads.query, what, ": cannot split ", heads.query,
          " query heads and ", heads.key_value, " key-value heads among ", ranks, " ranks");
  const std::int64_t group = heads.query / heads.key_value;
  std::vector<HeadShare> shares;
  if (ranks <= heads.key_value) {
    for (const Interval& key_value : shares_of(heads.key_value, 1, ranks, what)) {
      shares.push_back({.query = key_value.times(group), .key_value = key_value});
    }
    return shares;
  }
  const std::vector<Interval> holders = shares_of(ranks, 1, heads.key_value, what);
  for (std::int64_t head = 0; head < heads.key_value; ++head) {
    for (const Interval& query : shares_of(group, 1, holders[head].count, what)) {
      shares.push_back(
          {.query = {head * group + query.first, query.count}, .key_value = {head, 1}});
    }
  }
  return shares;
}

std::int64_t activation_unit(const Scheme& scheme) {
  const std::int64_t unit = unit_of(scheme.activations);
  // Inputs that are quantized together cannot be regrouped.
  return unit > 1 ? std::lcm(unit, unit_of(scheme.weights)) : 1;
}

std::int64_t input_unit(const Scheme& scheme, bool has_act_order) {
  return has_act_order ? 1 : std::lcm(activation_unit(scheme), unit_of(scheme.weights));
}

std::vector<Interval> inner_shares(std::int64_t features, std::int64_t unit, std::int64_t ranks,
                                   std::string_view what) {
  const std::int64_t fast_unit = std::lcm(unit, kFastUnit);
  return shares_of(features, features / fast_unit >= ranks ? fast_unit : unit, ranks, what);
}

}  // namespace narrowgauge
