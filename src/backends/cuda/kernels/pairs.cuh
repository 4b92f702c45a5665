#pragma once

#include "numbers.cuh"

// Arithmetic on pairs of f16 or bf16. All of it is `fma`, which sm_80 has for both types.
namespace narrowgauge::device {

template <class T>
constexpr int kFractionBits = kSame<T, f16> ? 10 : 7;
template <class T>
constexpr int kExponentBias = kSame<T, f16> ? 15 : 127;

template <class T>
__device__ constexpr u32 pair_power_of_two(int exponent) {
  const u32 element = (kExponentBias<T> + exponent) << kFractionBits<T>;
  return element * 0x00010001;
}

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

template <class T>
__device__ inline float pair_element(u32 pair, int index) {
  if constexpr (kSame<T, bf16>) {
    return __uint_as_float(index == 0 ? pair << 16 : pair & 0xFFFF0000);
  } else {
    return to_float(bit_cast<Vector<f16, 2>>(pair)[index]);
  }
}

/// One element of a pair, twice.
__device__ inline u32 pair_splat(u32 pair, int index) {
  const u16 element = bit_cast<Vector<u16, 2>>(pair)[index];
  u32 twice;
  asm("mov.b32 %0, {%1, %1};" : "=r"(twice) : "h"(element));
  return twice;
}

/// Two pairs of f16 as four e4m3 codes, rounded and saturated. Needs sm_89.
__device__ inline u32 narrow_to_e4m3(u32 low_pair, u32 high_pair) {
  u32 codes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      "cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "r"(low_pair), "r"(high_pair));
  return codes;
}

}  // namespace narrowgauge::device
