#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "ops/rotation.h"

namespace narrowgauge {

/// Rotary position embedding. Before any scaling, pair m has the frequency base^(-2m / width).
struct Rope {
  struct Unscaled {
    bool operator==(const Unscaled&) const = default;
  };

  /// Every frequency is divided by `factor`.
  struct Linear {
    float factor = 1;

    bool operator==(const Linear&) const = default;
  };

  /// The base grows with a sequence that is longer than the original context; see `Rotation`.
  struct Dynamic {
    float factor = 1;
    std::int64_t original_context = 0;

    bool operator==(const Dynamic&) const = default;
  };

  /// A pair that makes fewer than `low_turns` in the original context is slowed by `factor`; one
  /// that makes more than `high_turns` is left alone; those between are blended by their turns.
  struct Llama3 {
    float factor = 8;
    float low_turns = 1;
    float high_turns = 4;
    std::int64_t original_context = 8192;

    bool operator==(const Llama3&) const = default;
  };

  /// The same, but blended by their numbers.
  struct Yarn {
    float factor = 1;
    float low_turns = 1;
    float high_turns = 32;
    std::int64_t original_context = 0;
    /// Whether the blend is widened to begin and end at whole pairs.
    bool whole_pairs = true;

    bool operator==(const Yarn&) const = default;
  };

  /// Each pair is slowed by its own factor: the long one, if the sequence is longer than the
  /// original context.
  struct LongRope {
    std::vector<float> short_factors;
    std::vector<float> long_factors;
    std::int64_t original_context = 0;

    bool operator==(const LongRope&) const = default;
  };

  using Scaling = std::variant<Unscaled, Linear, Dynamic, Llama3, Yarn, LongRope>;

  /// The channels of a head that rotate; even.
  std::int64_t width = 0;
  float base = 10000;
  Scaling scaling = {};
  /// Multiplies those channels.
  float amplitude = 1;

  bool operator==(const Rope&) const = default;
};

[[nodiscard]] Rotation rotation_of(const Rope& rope);

/// The table of `Rotation::frequency`, in radians per position, rounded to fp32 where transformers
/// rounds them.
[[nodiscard]] std::vector<float> frequencies_of(const Rope& rope);

}  // namespace narrowgauge
