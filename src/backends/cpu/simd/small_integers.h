#pragma once

#include "backends/cpu/panels.h"
#include "backends/cpu/simd/dot.h"

// The formats whose values are small integers times a `kUnit`. `bytes` turns cells into the
// integers of four consecutive columns, for each of `kParts`, with `kBias` added to make them
// unsigned. `Sum` can multiply a block of `kColumns` of them with int8.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

struct Int8Codes {
  using Sum = ByteSum;
  static constexpr std::int64_t kColumns = kBlockColumns;
  static constexpr int kParts = 1;
  static constexpr int kBias = 128;
  static constexpr float kUnit = 1;

  static HWY_INLINE Ints bytes(Ints cells, int /*part*/) { return cells; }
};

struct Int4Codes {
  using Sum = NibbleSum;
  static constexpr std::int64_t kColumns = kBlockColumns;
  static constexpr int kParts = 2;
  static constexpr int kBias = 8;
  static constexpr float kUnit = 1;

  static HWY_INLINE Ints bytes(Ints cells, int part) { return nibbles(cells, part); }
};

struct E2m1Codes {
  using Sum = NibbleSum;
  static constexpr std::int64_t kColumns = kShortBlockColumns;
  static constexpr int kParts = 2;
  static constexpr int kBias = 12;
  static constexpr float kUnit = 0.5F;

  static HWY_INLINE Ints bytes(Ints cells, int part) {
    alignas(16) static constexpr std::array<std::uint8_t, 16> kBiasedHalves = {
        12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return hn::TableLookupBytes(hn::LoadDup128(kU8, kBiasedHalves.data()), nibbles(cells, part));
  }
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
