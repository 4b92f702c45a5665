#pragma once

#include "pairs.cuh"

// A weight format is a decoder. `pair<T>(word)` gives the codes at bits 0 and 16 of a word as a
// pair of f16 or bf16, exactly. Integer codes also take a word that holds their zero points
// likewise.
namespace narrowgauge::device {

/// (value & mask) ^ flip. Left to itself the compiler spends an instruction on each constant.
__device__ inline u32 mask_and_flip(u32 value, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

/// A pair of the power of two whose last place is 1: small integers can be written into its bits.
template <class T>
constexpr u32 kIntegerCarrier = kSame<T, f16> ? 0x64006400 : 0x43004300;

template <class Code>
struct Decoder;

/// Integers that fit the mantissa. With its sign bit flipped, a code counts up from the carrier.
template <int kBits>
struct NarrowIntegerDecoder {
  template <class T>
  static __device__ u32 pair(u32 word, u32 zeros = 0) {
    constexpr u32 kMask = ((1 << kBits) - 1) * 0x00010001;
    constexpr u32 kFlip = kIntegerCarrier<T> | (0x00010001 << (kBits - 1));
    return pair_subtract<T>(mask_and_flip(word, kMask, kFlip), (zeros & kMask) ^ kFlip);
  }
};

template <>
struct Decoder<i4> : NarrowIntegerDecoder<4> {};

template <>
struct Decoder<i8> {
  template <class T>
  static __device__ u32 pair(u32 word) {
    if constexpr (kSame<T, f16>) {
      return NarrowIntegerDecoder<8>::pair<T>(word);
    } else {
      // bf16 has room for seven bits. The sign bit lands in the exponent, where it adds 128.
      const u32 low_bits = mask_and_flip(word, 0x007F007F, kIntegerCarrier<T>);
      const u32 sign_bit = mask_and_flip(word, 0x00800080, kIntegerCarrier<T>);
      return pair_subtract<T>(low_bits, sign_bit);
    }
  }

  template <class T>
  static __device__ u32 pair(u32 word, u32 zeros) {
    if constexpr (kSame<T, f16>) {
      return NarrowIntegerDecoder<8>::pair<T>(word, zeros);
    } else {
      return pair_subtract<T>(pair<T>(word), pair<T>(zeros));
    }
  }
};

/// Small floats. Moved into the wider type's fields, their bits mean the same value under another
/// exponent bias, subnormals included; one multiplication corrects that.
template <int kExponentBits, int kMantissaBits>
struct SmallFloatDecoder {
  /// `shrunk_pair` is too small by this power of two.
  template <class T>
  static constexpr int kShrinkage = kExponentBias<T> - ((1 << (kExponentBits - 1)) - 1);

  /// Of the codes at `first_bit` and 16 bits above it.
  template <class T>
  static __device__ u32 shrunk_pair(u32 word, int first_bit) {
    constexpr int kMagnitudeBits = kExponentBits + kMantissaBits;
    constexpr int kSignShift = 15 - kMagnitudeBits;
    constexpr int kShift = kFractionBits<T> - kMantissaBits;
    constexpr u32 kSigns = 0x80008000;
    constexpr u32 kMagnitudes = (((1 << kMagnitudeBits) - 1) << kShift) * 0x00010001;
    if constexpr (kShift + kMagnitudeBits < kSignShift) {
      // The two shifted copies of a code do not overlap, so one multiplication makes both.
      const int in_byte = first_bit % 8;
      const u32 mask = ((2 << kMagnitudeBits) - 1) * 0x00010001 << in_byte;
      const u32 codes = (word >> (first_bit - in_byte)) & mask;
      return codes * ((1 << kSignShift | 1 << kShift) >> in_byte) & (kSigns | kMagnitudes);
    } else {
      const u32 codes = word >> first_bit;
      return ((codes << kSignShift) & kSigns) | ((codes << kShift) & kMagnitudes);
    }
  }

  template <class T>
  static __device__ u32 pair(u32 word) {
    return pair_multiply<T>(shrunk_pair<T>(word, 0), pair_power_of_two<T>(kShrinkage<T>));
  }
};

template <>
struct Decoder<e4m3> : SmallFloatDecoder<4, 3> {};

template <>
struct Decoder<e2m1> : SmallFloatDecoder<2, 1> {};

/// The four i4 codes at bits 0, 8, 16 and 24 as i8: (code - zero) x scale, which must fit.
__device__ inline u32 decode_i4_quad(u32 word, i32 zero, i32 scale) {
  // With 128 added every byte stays within 0..255, so one multiplication serves all four.
  const u32 unsigned_codes = mask_and_flip(word, 0x0F0F0F0F, 0x08080808);
  const u32 addend = static_cast<u32>(128 - (zero + 8) * scale) * 0x01010101;
  return (unsigned_codes * scale + addend) ^ 0x80808080;
}

/// The e4m3 codes 0 to 15 are evenly spaced, this many to 1.
constexpr float kSubnormalE4m3Steps = 512;

/// The four i4 codes at bits 0, 8, 16 and 24 as e4m3: (code - zero) / `kSubnormalE4m3Steps`. That
/// is only a sign and a magnitude, and much cheaper than a conversion.
__device__ inline u32 decode_i4_to_e4m3(u32 word, i32 zero) {
  const u32 unsigned_codes = mask_and_flip(word, 0x0F0F0F0F, 0x08080808);
  const u32 unsigned_zeros = static_cast<u32>(zero + 8) * 0x01010101;
  const u32 signs = (unsigned_zeros + 0x7F7F7F7F - unsigned_codes) & 0x80808080;
  return signs | __vabsdiffu4(unsigned_codes, unsigned_zeros);
}

/// The same without a zero point, when the codes' own top bits are the signs.
__device__ inline u32 decode_i4_to_e4m3(u32 word) {
  const u32 unsigned_codes = mask_and_flip(word, 0x0F0F0F0F, 0x08080808);
  return ((word << 4) & 0x80808080) | __vabsdiffu4(unsigned_codes, 0x08080808);
}

/// How the layout stores an e8m0 scale: this many halvings below the channel's scale.
struct Halvings {
  u8 count;
};

__device__ inline float to_float(Halvings scale) {
  return __uint_as_float(max(127 - scale.count, 0) << 23);
}

/// The two in a word's low bytes, as a pair of bf16.
__device__ inline u32 halvings_to_bf16_pair(u32 word) {
  const u32 counts = __vminu2(__byte_perm(word, 0, 0x4140), kExponentBias<bf16> * 0x00010001);
  return pair_power_of_two<bf16>(0) - (counts << kFractionBits<bf16>);
}

}  // namespace narrowgauge::device
