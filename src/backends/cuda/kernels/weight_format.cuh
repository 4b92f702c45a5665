#pragma once

#include "memory.cuh"
#include "weight_tile.h"

// From packed codes to tensor-core operands. A format is a `Decoder`; the kernels see it through
// `WeightFormat`.
namespace narrowgauge::device {

/// (value & mask) ^ flip. Left to itself the compiler spends an instruction on each constant.
__device__ inline u32 mask_and_flip(u32 value, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

// Arithmetic on pairs of f16 or bf16. All of it is `fma`, which sm_80 has for both types.

template <class T>
__device__ inline u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kSame<T, f16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class T>
__device__ inline u32 pair_multiply(u32 a, u32 b) {
  constexpr u32 kMinusZero = 0x80008000;
  return pair_fma<T>(a, b, kMinusZero);
}

template <class T>
__device__ inline u32 pair_subtract(u32 a, u32 b) {
  constexpr u32 kMinusOne = kSame<T, f16> ? 0xBC00BC00 : 0xBF80BF80;
  return pair_fma<T>(b, kMinusOne, a);
}

/// A pair of the power of two whose last place is 1: small integers can be written into its bits.
template <class T>
constexpr u32 kIntegerCarrier = kSame<T, f16> ? 0x64006400 : 0x43004300;

/// `pair<T>(word)` gives the codes at bits 0 and 16 of `word` as a pair of `T`, exactly.
template <class Code>
struct Decoder;

template <>
struct Decoder<i4> {
  template <class T>
  static __device__ u32 pair(u32 word) {
    constexpr u32 kBiasedZero = kIntegerCarrier<T> | 0x00080008;
    return pair_subtract<T>(mask_and_flip(word, 0x000F000F, kBiasedZero), kBiasedZero);
  }
};

template <>
struct Decoder<i8> {
  template <class T>
  static __device__ u32 pair(u32 word) {
    if constexpr (kSame<T, f16>) {
      constexpr u32 kBiasedZero = kIntegerCarrier<T> | 0x00800080;
      return pair_subtract<T>(mask_and_flip(word, 0x00FF00FF, kBiasedZero), kBiasedZero);
    } else {
      // bf16 has room for seven bits. The sign bit lands in the exponent, where it adds 128.
      const u32 low_bits = mask_and_flip(word, 0x007F007F, kIntegerCarrier<T>);
      const u32 sign_bit = mask_and_flip(word, 0x00800080, kIntegerCarrier<T>);
      return pair_subtract<T>(low_bits, sign_bit);
    }
  }
};

/// The group scales of a thread's two channels. Kept as bits, or the compiler would split them up.
template <class Scale>
struct ScalePair {
  Bits<Vector<Scale, 2>> bits;

  __device__ float value(int channel) const {
    if constexpr (kSame<Scale, bf16>) {
      return __uint_as_float(channel == 0 ? bits << 16 : bits & 0xFFFF0000);
    } else {
      return to_float(bit_cast<Vector<Scale, 2>>(bits)[channel]);
    }
  }

  /// A pair of `T` times one channel's scale, rounded once.
  template <class T>
  __device__ u32 times(u32 pair, int channel) const {
    if constexpr (kSame<T, Scale>) {
      return pair_multiply<T>(pair, __byte_perm(bits, 0, channel == 0 ? 0x1010 : 0x3232));
    } else {
      const float scale = value(channel);
      const float rest = scale - to_float(from_float<T>(scale));
      const u32 correction = pair_multiply<T>(pair, pack_pair<T>(rest, rest));
      return pair_fma<T>(pair, pack_pair<T>(scale, scale), correction);
    }
  }
};

template <class Config>
struct WeightFormat {
  using Code = typename Config::Code;
  using Scale = typename Config::Scale;
  using Operand = typename Config::Operand;

  static constexpr WeightTile tile() {
    return {Config::kCodeBits, Config::kDecoded != 0, Config::kGroupColumns, sizeof(Scale)};
  }

  static constexpr bool kDecoded = tile().decoded;
  static constexpr int kColumns = tile().columns();
  static constexpr int kGroups = tile().groups();
  static constexpr int kStripBytes = tile().strip_bytes();
  static constexpr int kTileBytes = tile().bytes();

  /// A step is one tensor-core instruction: 32 bytes of operands along K.
  static constexpr int kSteps = kColumns * sizeof(Operand) / 32;
  static constexpr int kHalfSteps = kSteps / 2;
  static constexpr int kGroupSteps = kGroups == 0 ? kSteps : kSteps / kGroups;

  /// The unscaled A fragment of one step, from a lane's words of the half strip that holds it.
  static __device__ Words decode(const Words& half, int step_in_half) {
    constexpr int kPairsPerWord = 16 / Config::kCodeBits;
    Words fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = step_in_half * 4 + i;
      const int shift = pair % kPairsPerWord * Config::kCodeBits;
      fragment[i] = Decoder<Code>::template pair<Operand>(half[pair / kPairsPerWord] >> shift);
    }
    return fragment;
  }

  /// One weight times its group scale, for kernels that do without the tensor cores.
  static __device__ float value_at(const u8* tile_data, int channel, int column) {
    const int offset = tile().code_offset(channel, column);
    float value;
    if constexpr (kSame<Code, i4>) {
      value = static_cast<i32>(u32{tile_data[offset / 8]} << (28 - offset % 8)) >> 28;
    } else {
      value = to_float(*reinterpret_cast<const Code*>(tile_data + offset / 8));
    }
    if constexpr (kGroups > 0) {
      const int scale_offset = tile().scale_offset(channel, column / Config::kGroupColumns);
      value *= to_float(*reinterpret_cast<const Scale*>(tile_data + scale_offset));
    }
    return value;
  }
};

}  // namespace narrowgauge::device
