#pragma once

#include <type_traits>

#include "backends/cpu/panels.h"
#include "backends/cpu/simd/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// What a group says about one strip of channels: value = (code - zero) x scale + offset. Terms
/// that the scheme lacks are neutral, and so is a channel's only scale, which is the epilogue's.
class GroupHeader {
 public:
  HWY_INLINE GroupHeader(const Panels& panels, const std::byte* header, std::int64_t lane)
      : panels_(panels), header_(header), lane_(lane) {}

  /// Only u8 scales can be had as integers.
  template <class Word>
  [[nodiscard]] HWY_INLINE Strip<Word> scales() const {
    if (!panels_.has_group_scales) {
      return splat_strip(Word{1});
    }
    if constexpr (std::is_same_v<Word, float>) {
      return load_scales(header_);
    } else {
      return load_bytes<std::uint8_t, Word>(header_);
    }
  }

  template <class Word>
  [[nodiscard]] HWY_INLINE Strip<Word> zeros() const {
    if (panels_.zero_points != ZeroPoints::integer) {
      return splat_strip(Word{0});
    }
    return load_bytes<std::int8_t, Word>(header_ + panels_.scales_bytes);
  }

  [[nodiscard]] HWY_INLINE Strip<float> offsets() const {
    if (panels_.zero_points != ZeroPoints::offset) {
      return splat_strip(0.0F);
    }
    return load_scales(header_ + panels_.scales_bytes);
  }

 private:
  template <class Byte, class Word>
  [[nodiscard]] HWY_INLINE Strip<Word> load_bytes(const std::byte* values) const {
    const Byte* bytes = reinterpret_cast<const Byte*>(values) + lane_;
    const Ints low = hn::PromoteTo(kI32, hn::LoadU(kNarrow<Byte>, bytes));
    const Ints high = hn::PromoteTo(kI32, hn::LoadU(kNarrow<Byte>, bytes + kLanes));
    if constexpr (std::is_same_v<Word, float>) {
      return {hn::ConvertTo(kF32, low), hn::ConvertTo(kF32, high)};
    } else {
      return {low, high};
    }
  }

  [[nodiscard]] HWY_INLINE Strip<float> load_scales(const std::byte* values) const {
    const DType type = panels_.scale_type;
    if (type == DType::bf16) {
      return load_strip_as(DType::bf16, values + 2 * lane_);
    }
    if (type == DType::e4m3) {
      const Strip<float> units = load_e4m3_strip<false>(values + lane_);
      return {units[0] * splat(kE4m3Unit), units[1] * splat(kE4m3Unit)};
    }
    if (type == DType::e8m0) {
      const Strip<std::int32_t> exponents = load_bytes<std::uint8_t, std::int32_t>(values);
      return {from_exponent(exponents[0]), from_exponent(exponents[1])};
    }
    if (type == DType::u8) {
      return load_bytes<std::uint8_t, float>(values);
    }
    return type == DType::f16 ? load_strip_as(DType::f16, values + 2 * lane_)
                              : load_strip_as(DType::f32, values + 4 * lane_);
  }

  /// Exponent 0 stands for 2^-127, which is subnormal. The scales of a weight are never NaN.
  static HWY_INLINE Floats from_exponent(Ints biased) {
    return hn::BitCast(kF32, hn::Max(hn::ShiftLeft<23>(biased), splat(1 << 22)));
  }

  const Panels& panels_;
  const std::byte* header_;
  std::int64_t lane_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
