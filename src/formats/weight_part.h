#pragma once

#include <cstdint>

#include "formats/weight_spec.h"

namespace narrowgauge {

/// Consecutive indices of an axis.
struct Interval {
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t end() const { return first + count; }

  /// The same, counted in parts of which each index has `size`.
  [[nodiscard]] Interval times(std::int64_t size) const { return {first * size, count * size}; }

  /// Counted from the start of `outer`.
  [[nodiscard]] Interval within(const Interval& outer) const {
    return {first - outer.first, count};
  }

  /// The whole blocks that it touches, on an axis of `extent`. `block` may be `Block::kWhole`.
  [[nodiscard]] Interval widened(std::int64_t block, std::int64_t extent) const;

  bool operator==(const Interval&) const = default;
};

/// A rectangle of a weight.
struct WeightPart {
  Interval outputs;
  Interval inputs;

  [[nodiscard]] static WeightPart whole(const WeightSpec& spec) {
    return {.outputs = {.count = spec.n}, .inputs = {.count = spec.k}};
  }

  [[nodiscard]] WeightPart within(const WeightPart& outer) const {
    return {outputs.within(outer.outputs), inputs.within(outer.inputs)};
  }

  bool operator==(const WeightPart&) const = default;
};

/// Of a matrix on the host. It is a view, unless it begins or ends inside a byte.
[[nodiscard]] Tensor part_of(const Tensor& matrix, const WeightPart& part);

/// The very values that `weight` has there. A part that begins inside a group lists the group of
/// each input, as under act-order.
[[nodiscard]] QuantizedWeight part_of(const QuantizedWeight& weight, const WeightPart& part);

/// The same, of a weight of `spec` whose `tensors` are whole, but for the codes: those are already
/// the part's.
[[nodiscard]] QuantizedWeight part_of(const WeightSpec& spec, WeightTensors tensors,
                                      const WeightPart& part);

}  // namespace narrowgauge
