#pragma once

#include <bit>

#include "backends/cpu/simd/decoders.h"

// Activations against weights that are small integers, without converting each weight to a float.
//
// A block of activations is written as integers times one `unit`, and each integer as int8 limbs.
// The products of limbs and codes, and their sum over the block, are exact. What is lost is the
// rounding to integers, and a block with an infinity or a NaN gives NaN.
//
// Three limbs lose at most 2^-23 of the block's largest magnitude (and 1% more), which is the size
// of the rounding of any fp32 sum which that value takes part in; e4m3 loses nothing. One limb
// loses 1/254 of it, and is for `Math::fast` and for activations that it holds exactly: int8, and
// e2m1.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

inline constexpr int kExactLimbs = 3;

/// `Total` is the type of a row's sums: int32 for int8 activations, which have no unit.
template <class Codes, int kLimbCount, class Total = float>
struct LimbBlock {
  using Word = Total;
  static constexpr int kLimbs = kLimbCount;
  static constexpr std::int64_t kColumns = Codes::kColumns;

  /// Least significant first; a word holds four columns.
  std::array<std::array<std::int32_t, kColumns / 4>, kLimbs> limbs;
  /// Cancels the bias of the codes.
  std::int32_t start;
  /// The value of the integer 1.
  Word unit;

  HWY_INLINE Word fill(const InputColumns& input) {
    if constexpr (std::is_same_v<Word, float>) {
      round(input);
    } else {
      std::memcpy(limbs.data(), input.data, kColumns);
      start = -Codes::kBias * std::accumulate(input.codes(), input.codes() + kColumns, 0);
      unit = 1;
    }
    return 0;
  }

  [[nodiscard]] Word sum() const {
    const std::int32_t integers = start / -Codes::kBias;
    return static_cast<Word>(integers) * unit;
  }

 private:
  using Values = std::array<Floats, kColumns / kLanes>;

  HWY_INLINE void round(const InputColumns& input) {
    const Values values = input.values<kColumns>();
    unit = unit_for(values, input.scaled_e2m1);

    const Floats per_unit = splat(1 / unit);
    Ints total = splat(0);
    for (std::size_t index = 0; index < values.size(); ++index) {
      const Ints integers = hn::NearestInt(values[index] * per_unit);
      total += integers;
      split(integers, index * kLanes);
    }
    // The integers of a block that is not finite are arbitrary, so this must be free to wrap.
    start = hn::GetLane(hn::SumOfLanes(kI32, total * splat(-Codes::kBias)));
  }

  /// The smallest unit in which every value fits the limbs; for three, a power of two.
  static HWY_INLINE float unit_for(const Values& values, bool scaled_e2m1) {
    Ints largest = splat(0);
    for (const Floats& vector : values) {
      largest = hn::Max(largest, magnitude_bits(vector));
    }
    const std::int32_t bits = hn::GetLane(hn::MaxOfLanes(kI32, largest));
    if (bits >= std::bit_cast<std::int32_t>(kInfinity)) {
      return std::numeric_limits<float>::quiet_NaN();
    }
    if constexpr (kLimbs == 1) {
      // In halves, e2m1's magnitudes are 1, 2, 3, 4, 6, 8 and 12. Whichever is the largest divides
      // 24, so that all become integers.
      const float largest_integer = scaled_e2m1 ? 24 : 127;
      return std::max(std::bit_cast<float>(bits) / largest_integer,
                      std::numeric_limits<float>::min());
    }
    // Limbs of 127 make 0x7F7F7F, a little short of 2^23, so the top of a binade counts as the
    // next.
    const int exponent = ((bits + 0x20000) >> 23) - 127;
    return power_of_two(std::max(exponent - 22, -126));
  }

  HWY_INLINE void split(Ints integers, std::int64_t column) {
    for (auto& limb : limbs) {
      auto* bytes = reinterpret_cast<std::uint8_t*>(limb.data());
      hn::StoreU(truncate<std::uint8_t>(integers), kNarrow<std::uint8_t>, bytes + column);
      integers = hn::ShiftRight<8>(integers + splat(128));
    }
  }
};

/// The dot products of one `LimbBlock` with a strip of a weight's block.
template <class Codes, int kLimbs>
class LimbSums {
 public:
  /// An implicit constructor would be compiled for the baseline instruction set.
  HWY_INLINE LimbSums() : sums_{} {}

  template <class Block>
  HWY_INLINE void add(const Block& block, int word, const Strip<std::int32_t>& codes) {
    NARROWGAUGE_UNROLL
    for (int limb = 0; limb < kLimbs; ++limb) {
      const Ints bytes = splat(block.limbs[limb][word]);
      sums_[0][limb].add(codes[0], bytes);
      sums_[1][limb].add(codes[1], bytes);
    }
  }

  template <class Block>
  [[nodiscard]] HWY_INLINE auto added_to(const Strip<typename Block::Word>& sums,
                                         const Block& block) const {
    const Strip<std::int32_t> integers = {join(block.start, 0), join(block.start, 1)};
    if constexpr (std::is_same_v<typename Block::Word, float>) {
      const Strip<float> units = {hn::ConvertTo(kF32, integers[0]),
                                  hn::ConvertTo(kF32, integers[1])};
      return multiply_add(units, splat_strip(block.unit), sums);
    } else {
      return Strip<std::int32_t>{sums[0] + integers[0], sums[1] + integers[1]};
    }
  }

 private:
  /// The terms may wrap, but their sum fits: it is below 32 x 8 x 2^23, or 16 x 12 x 2^23 for e2m1.
  [[nodiscard]] HWY_INLINE Ints join(std::int32_t start, int half) const {
    Ints sum = splat(start) + sums_[half][0].template shifted<0>();
    if constexpr (kLimbs == kExactLimbs) {
      sum += sums_[half][1].template shifted<8>() + sums_[half][2].template shifted<16>();
    }
    return sum;
  }

  std::array<std::array<typename Codes::Sum, kLimbs>, 2> sums_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
