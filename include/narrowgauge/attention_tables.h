#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/attention_options.h"

// The tables behind attention's options, on the host.
namespace narrowgauge {

/// fp32 `[tokens, pairs]`, with the amplitude multiplied in.
struct RopeTables {
  Tensor cos;
  Tensor sin;
};

/// `positions` is `[axes, tokens]`, with as many axes as `rope` has. The rules that depend on the
/// sequence's `length` take one more than the largest position by default.
[[nodiscard]] RopeTables rope_tables(const Rope& rope, std::span<const std::int32_t> positions,
                                     std::optional<std::int64_t> length = {});

/// One for each head. If their number is a power of two, the last is 2^-`max_exponent`.
[[nodiscard]] std::vector<float> alibi_slopes(std::int64_t heads, double max_exponent = 8);

/// The bucket of each key's index less its query's, from -`max_distance` to `max_distance`. Those
/// beyond share the bucket at their end.
[[nodiscard]] std::vector<std::int32_t> buckets_by_distance(const RelativeBuckets& buckets);

/// One sequence, as one query head sees it.
struct MaskSubject {
  std::int64_t tokens = 0;
  std::int64_t cached = 0;
  std::int64_t prefix_length = 0;
  std::int64_t head = 0;
};

/// `u8` `[tokens, keys]`, with 1 where a new token sees a key. A batch takes masks in this form.
[[nodiscard]] Tensor build_mask(const MaskOptions& mask, const MaskSubject& subject);

/// From that to `i32` `[tokens, ceil(keys / 32)]`, with key j at bit `j % 32` of word `j / 32`.
[[nodiscard]] Tensor pack_mask(const Tensor& mask);

}  // namespace narrowgauge
