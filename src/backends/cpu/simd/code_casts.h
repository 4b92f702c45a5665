#pragma once

#include "backends/cpu/simd/numbers.h"
#include "formats/codecs.h"

// The casts of formats/codecs.h for types of 8 bits or fewer, with a code in the low bits of each
// 32-bit lane.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

template <int kWidth, int kMantissaBits, int kBias>
HWY_INLINE Ints to_small_float(Floats values, float largest) {
  const Floats magnitude = hn::Min(hn::Abs(values), splat(largest));
  return round_magnitude<kMantissaBits, kBias>(magnitude) | sign_of<kWidth>(values);
}

template <int kWidth>
HWY_INLINE Ints to_small_integer(Floats values) {
  constexpr float kLimit = 1 << (kWidth - 1);
  return hn::NearestInt(hn::Clamp(values, splat(-kLimit), splat(kLimit - 1)));
}

/// Rounds and saturates. e8m0 takes only values that it holds.
template <DType kType>
HWY_INLINE Ints to_codes(Floats values) {
  if constexpr (kType == DType::e4m3) {
    const Ints codes = to_small_float<8, 3, 7>(values, codecs::E4M3::kLargest);
    return codes | unless_nan(values, splat(0), codecs::E4M3::kNan);
  } else if constexpr (kType == DType::e5m2) {
    const Ints codes = to_small_float<8, 2, 15>(values, codecs::E5M2::kLargest);
    return codes | unless_nan(values, splat(0), codecs::E5M2::kNan);
  } else if constexpr (kType == DType::e2m1) {
    return unless_nan(values, to_small_float<4, 1, 1>(values, codecs::E2M1::kLargest), 0);
  } else if constexpr (kType == DType::i8) {
    return unless_nan(values, to_small_integer<8>(values), 0);
  } else if constexpr (kType == DType::i4) {
    return unless_nan(values, to_small_integer<4>(values) & splat(0xF), 0);
  } else {
    static_assert(kType == DType::e8m0);
    return hn::ShiftRight<codecs::kMantissaBits>(hn::BitCast(kI32, values));
  }
}

template <int kWidth>
HWY_INLINE Floats from_small_integer(Ints codes) {
  return hn::ConvertTo(kF32, hn::ShiftRight<32 - kWidth>(hn::ShiftLeft<32 - kWidth>(codes)));
}

/// The bits above a code must be zero. e4m3 has `load_e4m3_strip`.
template <DType kType>
HWY_INLINE Floats from_codes(Ints codes) {
  if constexpr (kType == DType::e5m2) {
    return from_f16(truncate<std::uint16_t>(hn::ShiftLeft<8>(codes)));
  } else if constexpr (kType == DType::e2m1) {
    const Ints magnitude = codes & splat(7);
    const Ints normal = hn::ShiftLeft<22>(magnitude) + splat(codecs::bits_of(0.5F));
    const Ints subnormal = hn::Neg(magnitude) & splat(codecs::bits_of(0.5F));
    const Ints sign = hn::ShiftLeft<28>(codes ^ magnitude);
    return hn::BitCast(kF32, hn::IfThenElse(magnitude < splat(2), subnormal, normal) | sign);
  } else if constexpr (kType == DType::i8) {
    return from_small_integer<8>(codes);
  } else if constexpr (kType == DType::i4) {
    return from_small_integer<4>(codes);
  } else {
    static_assert(kType == DType::e8m0);
    const auto is_special = hn::Or(codes == splat(0), codes == splat(codecs::E8M0::kNan));
    const Ints mantissa = hn::IfThenElseZero(is_special, splat(codecs::E8M0::kHalf));
    return hn::BitCast(kF32, hn::ShiftLeft<codecs::kMantissaBits>(codes) | mantissa);
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
