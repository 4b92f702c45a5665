#pragma once

#include <bit>
#include <cstring>

#include "backends/cpu/simd/vectors.h"
#include "core/matrix.h"

// The conversions of formats/numbers.h, a vector at a time and with the same results.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

using Halves = hn::Vec<decltype(kNarrow<std::uint16_t>)>;

/// 2^exponent, for the exponents of normal floats.
constexpr float power_of_two(int exponent) {
  return std::bit_cast<float>((exponent + 127) << 23);
}

/// The bits of the nearest value of a narrower float type, for magnitudes within its range.
template <int kMantissaBits, int kBias>
HWY_INLINE Ints round_magnitude(Floats magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  const Ints bits = hn::BitCast(kI32, magnitude) - splat((127 - kBias) << 23);
  const Ints odd = hn::ShiftRight<kDropped>(bits) & splat(1);
  const Ints normal = hn::ShiftRight<kDropped>(bits + splat((1 << (kDropped - 1)) - 1) + odd);
  const Ints subnormal = hn::NearestInt(magnitude * splat(power_of_two(kBias - 1 + kMantissaBits)));
  const auto is_subnormal = hn::RebindMask(kI32, magnitude < splat(power_of_two(1 - kBias)));
  return hn::IfThenElse(is_subnormal, subnormal, normal);
}

/// The sign of each value, as the top one of `kWidth` bits.
template <int kWidth>
HWY_INLINE Ints sign_of(Floats values) {
  return hn::ShiftRight<32 - kWidth>(hn::BitCast(kI32, values)) & splat(1 << (kWidth - 1));
}

HWY_INLINE Ints unless_nan(Floats values, Ints code, std::int32_t nan_code) {
  return hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(values)), splat(nan_code), code);
}

/// The low bits of each lane.
template <class T>
HWY_INLINE auto truncate(Ints values) {
  return hn::TruncateTo(kNarrow<T>, hn::BitCast(kU32, values));
}

#if NARROWGAUGE_AVX

HWY_INLINE Floats from_f16(Halves bits) {
  return hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::float16_t>, bits));
}

HWY_INLINE Halves to_f16(Floats values) {
  return hn::BitCast(kNarrow<std::uint16_t>, hn::DemoteTo(kNarrow<hwy::float16_t>, values));
}

#else

// Where Highway has to emulate these, it truncates and knows neither infinity nor NaN.
HWY_INLINE Floats from_f16(Halves bits) {
  const Ints wide = hn::PromoteTo(kI32, bits);
  const Ints magnitude = wide & splat(0x7FFF);
  const Ints rebias = hn::IfThenElse(magnitude > splat(0x7BFF), splat(224 << 23), splat(112 << 23));
  const Floats normal = hn::BitCast(kF32, hn::ShiftLeft<13>(magnitude) + rebias);
  const Floats subnormal = hn::ConvertTo(kF32, magnitude) * splat(power_of_two(-24));
  const auto is_subnormal = hn::RebindMask(kF32, magnitude < splat(0x400));
  const Floats sign = hn::BitCast(kF32, hn::ShiftLeft<16>(wide ^ magnitude));
  return hn::IfThenElse(is_subnormal, subnormal, normal) | sign;
}

HWY_INLINE Halves to_f16(Floats values) {
  // 65536 comes out as the code of infinity.
  const Ints magnitude = round_magnitude<10, 15>(hn::Min(hn::Abs(values), splat(65536.0F)));
  return truncate<std::uint16_t>(unless_nan(values, magnitude, 0x7E00) | sign_of<16>(values));
}

#endif

HWY_INLINE Floats from_bf16(Halves bits) {
  return hn::BitCast(kF32, hn::ShiftLeft<16>(hn::PromoteTo(kU32, bits)));
}

HWY_INLINE Floats round_to_bf16(Floats values) {
  const Ints bits = hn::BitCast(kI32, values);
  const Ints odd = hn::ShiftRight<16>(bits) & splat(1);
  const Ints rounded = hn::AndNot(splat(0xFFFF), bits + splat(0x7FFF) + odd);
  return hn::BitCast(kF32, unless_nan(values, rounded, 0x7FC00000));
}

HWY_INLINE Halves to_bf16(Floats values) {
  return truncate<std::uint16_t>(hn::ShiftRight<16>(hn::BitCast(kI32, round_to_bf16(values))));
}

/// e4m3 is loaded in these units: its bits, moved into an fp16, stand for 1/256 of its value,
/// subnormal or not. A product puts the factor back once, rather than for every element.
inline constexpr float kE4m3Unit = 256;

/// A strip of e4m3, as the bits of fp16.
template <bool kMayBeNan>
HWY_INLINE Vector<std::uint16_t> load_e4m3_halves(const std::byte* source) {
  const hn::Rebind<std::int8_t, decltype(kI16)> bytes;
  const auto codes = hn::LoadU(bytes, reinterpret_cast<const std::int8_t*>(source));
  const auto moved = hn::BitCast(kU16, hn::ShiftLeft<7>(hn::PromoteTo(kI16, codes)));
  // Bit 14 now repeats the sign. It belongs to NaN alone, the one code that can carry into it.
  const auto carried = kMayBeNan ? moved + hn::Set(kU16, 0x80) : moved;
  return moved ^ (carried & hn::Set(kU16, 0x4000));
}

template <bool kMayBeNan>
HWY_INLINE Strip<float> load_e4m3_strip(const std::byte* source) {
  const auto halves = load_e4m3_halves<kMayBeNan>(source);
  return {from_f16(hn::LowerHalf(kNarrow<std::uint16_t>, halves)),
          from_f16(hn::UpperHalf(kNarrow<std::uint16_t>, halves))};
}

/// `bit_width(type) / 8` for the types here, in a form that folds into constants.
constexpr std::int64_t element_bytes(DType type) {
  if (type == DType::f32) {
    return 4;
  }
  return type == DType::f16 || type == DType::bf16 ? 2 : 1;
}

/// A vector of any float type.
HWY_INLINE Floats load_as(DType type, const std::byte* source) {
  if (type == DType::f32) {
    return load(reinterpret_cast<const float*>(source));
  }
  const auto* halves = reinterpret_cast<const std::uint16_t*>(source);
  const Halves bits = hn::LoadU(kNarrow<std::uint16_t>, halves);
  return type == DType::f16 ? from_f16(bits) : from_bf16(bits);
}

/// A strip of any float type, or of e4m3 in `kE4m3Unit`s.
HWY_INLINE Strip<float> load_strip_as(DType type, const std::byte* source) {
  if (type == DType::e4m3) {
    return load_e4m3_strip<true>(source);
  }
  return {load_as(type, source), load_as(type, source + kLanes * element_bytes(type))};
}

/// Stores a vector as any float type.
HWY_INLINE void store_as(DType type, Floats values, std::byte* destination) {
  if (type == DType::f32) {
    store(values, reinterpret_cast<float*>(destination));
  } else {
    hn::StoreU(type == DType::f16 ? to_f16(values) : to_bf16(values), kNarrow<std::uint16_t>,
               reinterpret_cast<std::uint16_t*>(destination));
  }
}

HWY_INLINE Floats round_as(DType type, Floats values) {
  if (type == DType::f32) {
    return values;
  }
  return type == DType::f16 ? from_f16(to_f16(values)) : round_to_bf16(values);
}

/// An array of any length and alignment, read or written a vector at a time from an index within
/// it. Lanes past its end read as zero and are not written.
template <class Byte>
class Numbers {
 public:
  Numbers(Byte* data, DType type, std::int64_t size) : data_(data), type_(type), size_(size) {}

  [[nodiscard]] std::int64_t size() const { return size_; }

  [[nodiscard]] Numbers slice(std::int64_t first, std::int64_t size) const {
    return {at(first), type_, size};
  }

  [[nodiscard]] HWY_INLINE Floats load(std::int64_t index) const {
    if (index + kLanes <= size_) [[likely]] {
      return load_as(type_, at(index));
    }
    Buffer buffer = {};
    std::memcpy(buffer.data(), at(index), at(size_) - at(index));
    return load_as(type_, buffer.data());
  }

  HWY_INLINE void store(std::int64_t index, Floats values) const {
    const bool whole = index + kLanes <= size_;
    Buffer buffer;
    store_as(type_, values, whole ? at(index) : buffer.data());
    if (!whole) [[unlikely]] {
      std::memcpy(at(index), buffer.data(), at(size_) - at(index));
    }
  }

 private:
  using Buffer = std::array<std::byte, sizeof(Floats)>;

  [[nodiscard]] Byte* at(std::int64_t index) const { return data_ + index * element_bytes(type_); }

  Byte* data_;
  DType type_;
  std::int64_t size_;
};

inline Numbers<const std::byte> floats(const float* data, std::int64_t size) {
  return {reinterpret_cast<const std::byte*>(data), DType::f32, size};
}

/// The first `size` elements of a row of an fp32 matrix.
HWY_INLINE Numbers<std::byte> row_of(const Matrix& matrix, std::int64_t row, std::int64_t size) {
  return {matrix.row(row), DType::f32, size};
}

/// Writes `source` as fp32, and zeros after it up to `size`, a multiple of the vector length.
template <class Byte>
void widen(const Numbers<Byte> source, float* destination, std::int64_t size) {
  for (std::int64_t index = 0; index < size; index += kLanes) {
    store(index < source.size() ? source.load(index) : splat(0.0F), destination + index);
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
