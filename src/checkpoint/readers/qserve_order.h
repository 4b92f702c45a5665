#pragma once

#include <cstdint>

// Where QServe's W4A8 kernel wants each code and second-level scale.
namespace narrowgauge::qserve {

/// Codes lie in tiles of this many channels and inputs.
constexpr std::int64_t kTile = 32;
/// What makes a code unsigned.
constexpr int kMiddle = 8;

// The byte of a code is the sum of two offsets, in a weight of `k` inputs.
[[nodiscard]] constexpr std::int64_t channel_offset(std::int64_t channel, std::int64_t k) {
  return channel / kTile * (kTile * k / 2) + 64 * (channel % 8) + 4 * (channel % 16 / 8);
}

[[nodiscard]] constexpr std::int64_t input_offset(std::int64_t input) {
  return 512 * (input / kTile) + 16 * (input % 16 / 4) + 8 * (input % kTile / 16) + input % 4;
}

[[nodiscard]] constexpr int nibble_shift(std::int64_t channel) {
  return channel % kTile < 16 ? 0 : 4;
}

/// Of a channel, in the tables `[groups, N]` of the second level.
[[nodiscard]] constexpr std::int64_t table_column(std::int64_t channel) {
  return channel / kTile * kTile + 4 * (channel % 8) + channel % kTile / 8;
}

}  // namespace narrowgauge::qserve
