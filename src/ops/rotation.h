#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace narrowgauge {

/// Rotary position embedding. Pair m, of channels m and m + width / 2, turns by the fp32 product of
/// the position and `frequency(m)`, and is multiplied by `amplitude`. Channels from `width` on pass
/// unchanged; 0 means no rotation.
struct Rotation {
  /// A sequence of a length L above `original_length` takes a second row of frequencies, as they
  /// would be if their base were g^(width / (width - 2)) times as large, with
  /// g = 1 + growth x (L / original_length - 1).
  struct Extension {
    std::int64_t original_length = 0;
    float growth = 0;

    bool operator==(const Extension&) const = default;
  };

  std::int64_t width = 0;
  float amplitude = 1;
  std::optional<Extension> extension = {};

  [[nodiscard]] std::int64_t pairs() const { return width / 2; }

  /// `table` has a row of `pairs()` frequencies, and a second one if there is an extension.
  [[nodiscard]] float frequency(const float* table, std::int64_t pair, std::int64_t length) const {
    if (!extension || length <= extension->original_length) {
      return table[pair];
    }
    const double excess = static_cast<double>(length - extension->original_length) /
                          static_cast<double>(extension->original_length);
    const double share =
        static_cast<double>(pair) / static_cast<double>(std::max<std::int64_t>(pairs() - 1, 1));
    return static_cast<float>(table[pairs() + pair] *
                              std::pow(1 + extension->growth * excess, -share));
  }

  bool operator==(const Rotation&) const = default;
};

}  // namespace narrowgauge
