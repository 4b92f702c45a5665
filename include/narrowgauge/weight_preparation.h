#pragma once

#include <cstdint>
#include <span>

#include "narrowgauge/quantized_weight.h"

// Reshaping quantized weights on the host. No value is ever rounded again: where rows that shared a
// scale part company, each takes a copy, and the result's scheme says so.
namespace narrowgauge {

/// One after another along N, as for q, k and v. The parts must agree in format and K, and in all
/// that concerns the input: groups, multipliers and a calibrated scale.
[[nodiscard]] QuantizedWeight join(std::span<const QuantizedWeight> parts);

/// Adds zeros at the end of each axis, up to `shape`. It never truncates. New inputs that join a
/// group with an offset are cancelled by an input multiplier of 0.
[[nodiscard]] QuantizedWeight pad(const QuantizedWeight& weight, const Shape& shape);
[[nodiscard]] Tensor pad(const Tensor& tensor, const Shape& shape);

/// One of `ranks` equal parts of an axis, which is padded first if it does not divide.
struct Shard {
  std::int64_t rank = 0;
  std::int64_t ranks = 1;
  /// The length of a part is rounded up to a multiple of this.
  std::int64_t multiple = 1;
};

/// Splits N, as for q, k, v, gate and up. Shard each of them before joining them.
[[nodiscard]] QuantizedWeight column_parallel_shard(const QuantizedWeight& weight,
                                                    const Shard& shard);

/// Splits K, as for o and down; the shards' outputs add up. The length of a part is also a multiple
/// of the group size, except with act-order, where each part keeps all the scales.
[[nodiscard]] QuantizedWeight row_parallel_shard(const QuantizedWeight& weight, const Shard& shard);

/// Reorders the first axis from q, k and v of each head in turn to all q, all k, all v.
[[nodiscard]] QuantizedWeight reorder_head_major_qkv(const QuantizedWeight& weight,
                                                     std::int64_t heads);
[[nodiscard]] Tensor reorder_head_major_qkv(const Tensor& tensor, std::int64_t heads);

}  // namespace narrowgauge
