#include "layers/position_bias.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMaxTable = std::int64_t{1} << 17;

/// Among the `count` buckets of one side. It rounds as transformers does, in fp32, since some
/// distances fall exactly on an edge.
std::int64_t bucket_of(std::int64_t distance, std::int64_t count, std::int64_t max_distance) {
  const std::int64_t exact = count / 2;
  if (distance < exact) {
    return distance;
  }
  const float reached = std::log(static_cast<float>(distance) / static_cast<float>(exact));
  const auto whole =
      static_cast<float>(std::log(static_cast<double>(max_distance) / static_cast<double>(exact)));
  const float beyond_exact = reached / whole * static_cast<float>(count - exact);
  return std::min(count - 1, exact + static_cast<std::int64_t>(beyond_exact));
}

}  // namespace

std::vector<float> alibi_slopes(std::int64_t heads, double max_exponent) {
  require(heads >= 1 && heads <= kMaxTable, "ALiBi: there must be 1 to ", kMaxTable,
          " heads, but there are ", heads);
  require(std::isfinite(max_exponent), "ALiBi: the largest exponent must be finite, but is ",
          max_exponent);
  const auto regular = static_cast<double>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  std::vector<float> slopes;
  for (std::int64_t index = 0; index < heads; ++index) {
    // Heads beyond a power of two fall halfway between the first ones.
    const auto head = static_cast<double>(index);
    const double steps = head < regular ? head + 1 : head - regular + 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-max_exponent * steps / regular)));
  }
  return slopes;
}

std::vector<std::int32_t> buckets_by_distance(const RelativeBuckets& buckets) {
  const std::int64_t reach = buckets.max_distance;
  const std::int64_t side = buckets.two_sided ? buckets.count / 2 : buckets.count;
  require(side >= 2, "relative bias: a side needs 2 buckets or more, but has ", side);
  require(reach > side / 2, "relative bias: the largest distance must be above the ", side / 2,
          " that have a bucket each, but is ", reach);
  require(reach <= kMaxTable, "relative bias: the largest distance may be ", kMaxTable,
          " at most, but is ", reach);

  std::vector<std::int32_t> table(2 * reach + 1);
  for (std::int64_t distance = 1; distance <= reach; ++distance) {
    const std::int64_t bucket = bucket_of(distance, side, reach);
    table[reach - distance] = static_cast<std::int32_t>(bucket);
    table[reach + distance] = static_cast<std::int32_t>(buckets.two_sided ? side + bucket : 0);
  }
  return table;
}

std::vector<float> bias_by_distance(const RelativeBuckets& buckets,
                                    std::span<const float> weights) {
  const std::vector<std::int32_t> table = buckets_by_distance(buckets);
  require(std::ssize(weights) % buckets.count == 0, "relative bias: ", weights.size(),
          " weights do not divide among ", buckets.count, " buckets");
  const std::int64_t heads = std::ssize(weights) / buckets.count;
  std::vector<float> bias;
  for (std::int64_t head = 0; head < heads; ++head) {
    for (const std::int32_t bucket : table) {
      bias.push_back(weights[bucket * heads + head]);
    }
  }
  return bias;
}

}  // namespace narrowgauge
