#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

namespace narrowgauge {

/// Rotary position embedding of `width` channels; 0 means none. Pair m, of the channels
/// `channel_of(m)` and `distance()` further, turns by the fp32 product of the position on its axis
/// and `frequency(m)`, and is multiplied by `amplitude`. Other channels pass unchanged.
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
  std::int64_t first_channel = 0;
  /// Between the channels of a pair, if it is not half the width, which it must divide.
  std::optional<std::int64_t> pair_distance = {};
  /// The positions that a token has, up to 3.
  int axes = 1;

  [[nodiscard]] std::int64_t pairs() const { return width / 2; }
  [[nodiscard]] std::int64_t distance() const { return pair_distance.value_or(pairs()); }

  [[nodiscard]] std::int64_t channel_of(std::int64_t pair) const {
    return first_channel + pair / distance() * 2 * distance() + pair % distance();
  }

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

/// What a `Rotation` reads, in device memory.
struct RotationTables {
  /// The table of `Rotation::frequency`.
  const float* frequencies = nullptr;
  /// `[pairs]`, if there are several axes.
  const std::int32_t* pair_axes = nullptr;
};

}  // namespace narrowgauge
