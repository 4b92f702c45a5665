#pragma once

#include <bit>

#include "backends/cpu/simd/decoders.h"

// Float activations against 4-bit weights, without converting each weight to a float.
//
// A block of 32 activations is written as 24-bit integers times one power of two, and each integer
// as three int8 limbs. The products of limbs and nibbles, and their sum over the block, are exact.
// What is lost is the rounding to 24 bits: at most 2^-23 of the block's largest magnitude (and 1%
// more), which is the size of the rounding of any fp32 sum which that value takes part in. A block
// with an infinity or a NaN gives NaN.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

struct alignas(128) LimbBlock {
  using Word = float;
  static constexpr int kLimbs = 3;
  static constexpr int kSteps = kBlockColumns / 8;

  /// Even or odd columns, to meet the low or the high nibbles; a word for each step.
  using Plane = std::array<std::int32_t, kSteps>;

  /// `[limb][parity]`, least significant first.
  std::array<std::array<Plane, 2>, kLimbs> planes;
  /// Cancels the 8 that the layout adds to each weight.
  std::int32_t start;
  /// The value of the integer 1.
  float unit;

  HWY_INLINE Word fill(DType type, const std::byte* source) {
    FloatBlock values;
    values.fill(type, source);
    unit = unit_for(values);

    const Floats per_unit = splat(1 / unit);
    Ints sum = splat(0);
    for (std::int64_t column = 0; column < kBlockColumns; column += kStripLanes) {
      const Ints low = hn::NearestInt(load(&values.words[column]) * per_unit);
      const Ints high = hn::NearestInt(load(&values.words[column + kLanes]) * per_unit);
      sum += low + high;
      split(hn::ConcatEven(kI32, high, low), 0, column / 2);
      split(hn::ConcatOdd(kI32, high, low), 1, column / 2);
    }
    start = hn::GetLane(hn::SumOfLanes(kI32, sum * splat(-8)));
    return 0;
  }

  /// The dot products with a strip of a weight's block, in `unit`s. `each_step(step)` is for
  /// prefetches, which cost least when they are spread out.
  template <class EachStep>
  [[nodiscard]] HWY_INLINE Strip<std::int32_t> times(const std::byte* cells,
                                                     const EachStep& each_step) const {
    std::array<std::array<NibbleSum, kLimbs>, 2> sums;
    NARROWGAUGE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      each_step(step);
      const Strip<std::int32_t> words = load_cells(cells + step * kStepBytes<Int4Decoder>);
      NARROWGAUGE_UNROLL
      for (int parity = 0; parity < 2; ++parity) {
        const Strip<std::int32_t> codes = {nibbles(words[0], parity), nibbles(words[1], parity)};
        NARROWGAUGE_UNROLL
        for (int limb = 0; limb < kLimbs; ++limb) {
          const Ints bytes = splat(planes[limb][parity][step]);
          sums[0][limb].add(codes[0], bytes);
          sums[1][limb].add(codes[1], bytes);
        }
      }
    }
    return {join(sums[0]), join(sums[1])};
  }

 private:
  /// The smallest power of two in units of which every value fits three limbs.
  static HWY_INLINE float unit_for(const FloatBlock& values) {
    Ints largest = splat(0);
    for (std::int64_t column = 0; column < kBlockColumns; column += kLanes) {
      largest = hn::Max(largest, magnitude_bits(load(&values.words[column])));
    }
    const std::int32_t bits = hn::GetLane(hn::MaxOfLanes(kI32, largest));
    if (bits >= std::bit_cast<std::int32_t>(kInfinity)) {
      return std::numeric_limits<float>::quiet_NaN();
    }
    // Limbs of 127 make 0x7F7F7F, a little short of 2^23, so the top of a binade counts as the
    // next.
    const int exponent = ((bits + 0x20000) >> 23) - 127;
    return power_of_two(std::max(exponent - 22, -126));
  }

  HWY_INLINE void split(Ints integers, int parity, std::int64_t offset) {
    for (auto& limb : planes) {
      auto* bytes = reinterpret_cast<std::uint8_t*>(limb[parity].data());
      hn::StoreU(truncate<std::uint8_t>(integers), kNarrow<std::uint8_t>, bytes + offset);
      integers = hn::ShiftRight<8>(integers + splat(128));
    }
  }

  static HWY_INLINE Ints nibbles(Ints words, int parity) {
    return (parity == 0 ? words : hn::ShiftRight<4>(words)) & splat(0x0F0F0F0F);
  }

  /// The terms may wrap, but their sum is below 32 x 8 x 2^23 and fits.
  [[nodiscard]] HWY_INLINE Ints join(const std::array<NibbleSum, kLimbs>& sums) const {
    return splat(start) + sums[0].shifted<0>() + sums[1].shifted<8>() + sums[2].shifted<16>();
  }
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
