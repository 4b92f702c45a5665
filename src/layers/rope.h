#pragma once

#include <cstdint>
#include <variant>
#include <vector>

namespace narrowgauge {

/// Rotary position embedding. Before any scaling, pair m has the frequency base^(-2m / width).
struct Rope {
  struct Unscaled {};

  /// Every frequency is divided by `factor`.
  struct Linear {
    float factor = 1;
  };

  /// A pair that makes fewer than `low_turns` in the original context is slowed by `factor`; one
  /// that makes more than `high_turns` is left alone; those between are blended.
  struct Llama3 {
    float factor = 8;
    float low_turns = 1;
    float high_turns = 4;
    float original_context = 8192;
  };

  using Scaling = std::variant<Unscaled, Linear, Llama3>;

  /// The channels of a head that rotate; even.
  std::int64_t width = 0;
  float base = 10000;
  Scaling scaling = {};
};

/// `[width / 2]`, in radians per position, rounded to fp32 where transformers rounds them.
[[nodiscard]] std::vector<float> frequencies_of(const Rope& rope);

}  // namespace narrowgauge
