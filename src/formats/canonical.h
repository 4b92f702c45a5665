#pragma once

#include <cstdint>
#include <optional>

#include "formats/weight_spec.h"

// Back ends know few kinds of weight; ops/matmul.h lists them. This maps every other kind to one of
// those, and back.
namespace narrowgauge {

/// What a canonical weight no longer says. It shares no memory with the original.
struct WeightRemainder {
  /// The original's.
  WeightSpec spec;
  /// `i32 [canonical K]`, if columns moved: the input that each one takes, or -1 for a zero.
  std::optional<Tensor> column_order = {};
  /// `[original K]`, of a float type, in the input's own order.
  std::optional<Tensor> input_multipliers = {};
  std::optional<float> input_scale = {};
  std::int32_t input_zero_point = 0;
  /// `i32 [N]`, if the activations have zero points: the sum of each channel's integer weights.
  std::optional<Tensor> weight_sums = {};
  /// `f32 [N, 1]`, if the canonical spec has them.
  std::optional<Tensor> channel_offsets = {};

  /// The original's own tensors, wherever the canonical weight's differ. Only `restore` reads them.
  std::optional<Tensor> groups = {};
  std::optional<Tensor> scales = {};
  std::optional<Tensor> zeros = {};
  std::optional<Tensor> outer_scales = {};
};

struct CanonicalWeight {
  /// What a back end packs. It shares the original's codes, unless columns moved.
  QuantizedWeight weight;
  WeightRemainder remainder;

  /// `spec_of(weight)`, and what only the remainder or the values tell.
  [[nodiscard]] WeightSpec spec() const;
};

/// Widens scales to rows, folds a channel's two scales into one fp32 product, and sorts act-order
/// columns by group, stably. Groups of uneven length are padded to multiples of 32, which changes K
/// and the group size. Per-channel offsets become one group or, against int8 codes, channel offsets
/// beside unsigned codes. The activations' side is kept.
[[nodiscard]] CanonicalWeight canonical(const QuantizedWeight& weight);

/// The spec of that weight, if its groups are even.
[[nodiscard]] WeightSpec canonical(const WeightSpec& spec);

/// The exact inverse of `canonical`.
[[nodiscard]] QuantizedWeight restore(const QuantizedWeight& weight,
                                      const WeightRemainder& remainder);

}  // namespace narrowgauge
