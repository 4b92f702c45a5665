#pragma once

#include "backends/cpu/simd/vectors.h"

// Integer products that add up neighbouring elements, which Highway 1.0.3 lacks or cannot make as
// cheap. Each argument is a vector of 32-bit words that hold the narrower elements.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Fixes the order of a running sum. Otherwise the compiler regroups its additions into a
/// tree, for which it has too few registers.
template <class Lanes>
HWY_INLINE Lanes in_order(Lanes sum) {
#if NARROWGAUGE_AVX
  auto raw = sum.raw;
  asm volatile("" : "+v"(raw));
  return {raw};
#else
  return sum;
#endif
}

/// Per word, the dot product of two pairs of int16.
HWY_INLINE Ints dot_shorts(Ints a, Ints b) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_madd_epi16(a.raw, b.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_madd_epi16(a.raw, b.raw)};
#else
  Ints other = hn::Zero(kI32);
  const Ints sum = hn::ReorderWidenMulAccumulate(kI32, hn::BitCast(kI16, a), hn::BitCast(kI16, b),
                                                 hn::Zero(kI32), other);
  return hn::RearrangeToOddPlusEven(sum, other);
#endif
}

HWY_INLINE Ints add_dot_shorts(Ints sum, Ints a, Ints b) {
#if NARROWGAUGE_AVX
  // As one statement, the pair needs one spare register, which is all that a full tile leaves.
  auto raw = sum.raw;
  decltype(raw) product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
      : "+v"(raw), "=&v"(product)
      : "v"(a.raw), "v"(b.raw));
  return {raw};
#else
  return sum + dot_shorts(a, b);
#endif
}

/// Byte `part` (0 or 1) of each 16 bits, as an int16. `T` says whether bytes are signed.
template <class T>
HWY_INLINE Ints widen_bytes(Ints words, int part) {
  const auto pairs = hn::BitCast(hn::ScalableTag<hwy::MakeWide<T>>(), words);
  return hn::BitCast(kI32, hn::ShiftRight<8>(part == 0 ? hn::ShiftLeft<8>(pairs) : pairs));
}

/// Half `part` (0 or 1) of each byte, as a byte.
HWY_INLINE Ints nibbles(Ints words, int part) {
  return (part == 0 ? words : hn::ShiftRight<4>(words)) & splat(0x0F0F0F0F);
}

#ifdef NARROWGAUGE_VNNI

/// Adds, per word, the dot product of four uint8 and four int8. It wraps and never saturates.
HWY_INLINE Ints add_dot_bytes(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  auto raw = sum.raw;
  asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw));
  return {raw};
}

/// Per word, a running dot product of uint8 with int8.
class ByteSum {
 public:
  static constexpr int kRegisters = 1;

  HWY_INLINE ByteSum() : sum_(hn::Zero(kI32)) {}

  HWY_INLINE void add(Ints codes, Ints bytes) { sum_ = add_dot_bytes(sum_, codes, bytes); }

  /// The sum times 2^kShift, modulo 2^32.
  template <int kShift>
  [[nodiscard]] HWY_INLINE Ints shifted() const {
    return hn::ShiftLeft<kShift>(sum_);
  }

 private:
  Ints sum_;
};

using NibbleSum = ByteSum;

#else

/// Per 16 bits, the dot product of two bytes below 128 with two int8.
HWY_INLINE Shorts dot_byte_pairs(Ints small_bytes, Ints bytes) {
#if HWY_TARGET == HWY_AVX3
  return {_mm512_maddubs_epi16(small_bytes.raw, bytes.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_maddubs_epi16(small_bytes.raw, bytes.raw)};
#else
  const auto product = [&](int part) {
    return hn::BitCast(kI16, widen_bytes<std::uint8_t>(small_bytes, part)) *
           hn::BitCast(kI16, widen_bytes<std::int8_t>(bytes, part));
  };
  return product(0) + product(1);
#endif
}

/// Per word, a running dot product of int8 with 32 bytes below 16, or with 16 bytes below 32. It is
/// kept in two int16, as 16 x 15 x 128 and 8 x 31 x 128 fit one.
class NibbleSum {
 public:
  static constexpr int kRegisters = 1;

  HWY_INLINE NibbleSum() : sums_(hn::Zero(kI16)) {}

  HWY_INLINE void add(Ints nibbles, Ints bytes) {
    sums_ = in_order(sums_ + dot_byte_pairs(nibbles, bytes));
  }

  /// The sum times 2^kShift, modulo 2^32.
  template <int kShift>
  [[nodiscard]] HWY_INLINE Ints shifted() const {
    // The widening multiplies for free, by as much as an int16 holds.
    constexpr int kByFactor = kShift % 16;
    const Ints factors = hn::BitCast(kI32, hn::Set(kI16, 1 << kByFactor));
    return hn::ShiftLeft<kShift - kByFactor>(dot_shorts(hn::BitCast(kI32, sums_), factors));
  }

 private:
  Shorts sums_;
};

/// Per word, a running dot product of uint8 with int8, over up to 32 elements.
class ByteSum {
 public:
  static constexpr int kRegisters = 2;

  HWY_INLINE ByteSum() : halves_{} {}

  HWY_INLINE void add(Ints codes, Ints bytes) {
    halves_[0].add(nibbles(codes, 0), bytes);
    halves_[1].add(nibbles(codes, 1), bytes);
  }

  /// The sum times 2^kShift, modulo 2^32.
  template <int kShift>
  [[nodiscard]] HWY_INLINE Ints shifted() const {
    return halves_[0].shifted<kShift>() + halves_[1].shifted<kShift + 4>();
  }

 private:
  std::array<NibbleSum, 2> halves_;
};

#endif

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
