#pragma once

#include <cstdint>
#include <span>
#include <vector>

// The tables of `Score::Bias`.
namespace narrowgauge {

/// One for each head. If their number is a power of two, the last is 2^-`max_exponent`.
[[nodiscard]] std::vector<float> alibi_slopes(std::int64_t heads, double max_exponent = 8);

/// T5's classes of distance: half of them hold one distance each, and the rest widen geometrically
/// up to `max_distance`.
struct RelativeBuckets {
  std::int64_t count = 32;
  std::int64_t max_distance = 128;
  /// Whether later keys have half of the buckets, as in an encoder, or all fall in bucket 0.
  bool two_sided = true;
};

/// The bucket of each key's index less its query's, from -`max_distance` to `max_distance`. Those
/// beyond share the bucket at their end.
[[nodiscard]] std::vector<std::int32_t> buckets_by_distance(const RelativeBuckets& buckets);

/// For `Score::Bias::by_distance` with a reach of `max_distance`. `weights` is `[buckets, heads]`,
/// as T5 stores it.
[[nodiscard]] std::vector<float> bias_by_distance(const RelativeBuckets& buckets,
                                                  std::span<const float> weights);

}  // namespace narrowgauge
