#pragma once

#include "integers.h"

// Element types, named as in `DType`, and conversions that round to nearest even.
namespace narrowgauge::device {

using f32 = float;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

struct e4m3 {
  u8 bits;
};

struct e5m2 {
  u8 bits;
};

/// Only tags: two of them share a byte.
struct i4;
struct e2m1;

struct e8m0 {
  u8 bits;
};

/// In place of the type of something that a configuration does without.
struct Absent {};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kCondition, class IfTrue, class IfFalse>
struct Selection {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Selection<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Select = typename Selection<kCondition, IfTrue, IfFalse>::Type;

template <class T>
constexpr bool kPresent = !kSame<T, Absent>;

template <class T>
constexpr int kBitsOf = 8 * sizeof(T);
template <>
constexpr int kBitsOf<i4> = 4;
template <>
constexpr int kBitsOf<e2m1> = 4;

/// The unsigned integer as wide as a `T` of 2, 4 or 8 bytes.
template <class T>
using Bits = Select<sizeof(T) == 2, u16, Select<sizeof(T) == 4, u32, u64>>;

/// Neighbouring elements that move in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T items[kCount];

  __device__ T& operator[](int index) { return items[index]; }
  __device__ const T& operator[](int index) const { return items[index]; }
};

template <class To, class From>
__device__ inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
__device__ constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

/// The two e4m3 codes in `codes` as a pair of f16, exactly.
__device__ inline u32 widen_e4m3_pair(u16 codes) {
  u32 pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  // In f16's fields the same bits mean 2^-8 of the value. The NaN code becomes 480.
  const u32 spread = __byte_perm(codes, 0, 0x1404);
  const u32 small = (spread & 0x80008000) | ((spread & 0x7F007F00) >> 1);
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5C005C00));
#endif
  return pair;
}

__device__ inline float to_float(f32 value) {
  return value;
}

__device__ inline float to_float(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ inline float to_float(bf16 value) {
  return __uint_as_float(u32{value.bits} << 16);
}

__device__ inline float to_float(e4m3 value) {
  return to_float(f16{static_cast<u16>(widen_e4m3_pair(value.bits))});
}

__device__ inline float to_float(e8m0 value) {
  // The first mantissa bit makes byte 0 the subnormal 2^-127, and byte 255 NaN.
  const bool is_extreme = value.bits == 0 || value.bits == 0xFF;
  return __uint_as_float(u32{value.bits} << 23 | (is_extreme ? 1U << 22 : 0));
}

__device__ inline float to_float(i8 value) {
  return value;
}

__device__ inline float to_float(u8 value) {
  return value;
}

/// Two floats as a pair of f16 or bf16, `low` in the low half.
template <class T>
__device__ inline u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kSame<T, bf16>);
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// The code of an e4m3 or e5m2, for cards that have no instruction for it.
template <class T>
__device__ inline u32 round_to_fp8(float value) {
  constexpr bool kE4m3 = kSame<T, e4m3>;
  constexpr int kDroppedBits = kE4m3 ? 20 : 21;
  constexpr float kSmallestNormal = kE4m3 ? 0x1p-6F : 0x1p-14F;
  if (value != value) {
    return 0x7F;
  }
  // Adding a number whose last place is the code's last place rounds the magnitude. Scaled so that
  // the smallest normal numbers meet, fp32's exponent field is then the code's.
  const float magnitude = fminf(fabsf(value), kE4m3 ? 448.0F : 57344.0F);
  const u32 binade = __float_as_uint(fmaxf(magnitude, kSmallestNormal)) & 0x7F800000;
  const float carrier = __uint_as_float(binade) * (1 << kDroppedBits);
  const float rounded = __fsub_rn(__fadd_rn(magnitude, carrier), carrier);
  const u32 sign = (__float_as_uint(value) >> 24) & 0x80;
  return sign | (__float_as_uint(rounded * (0x1p-126F / kSmallestNormal)) >> kDroppedBits);
}

/// Two floats as e4m3 or e5m2 codes, `low` in the low byte.
template <class T>
__device__ inline u16 pack_fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  if constexpr (kSame<T, e4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return round_to_fp8<T>(low) | round_to_fp8<T>(high) << 8;
#endif
}

__device__ inline u32 pack_e4m3_quad(float first, float second, float third, float fourth) {
  return pack_fp8_pair<e4m3>(first, second) | u32{pack_fp8_pair<e4m3>(third, fourth)} << 16;
}

/// Codes count halves up to 2, ones up to 4 and twos up to 6. Each stretch is one saturating ramp,
/// added to a number whose last place is 1. The ramps take NaN to 0.
__device__ inline u32 round_to_e2m1(float value) {
  const float half = __fmul_rn(value, 0.5F);  // which also clears the sign of a NaN
  float count = fmaf(__saturatef(fabsf(half)), 4.0F, 0x1p23F);
  count = fmaf(__saturatef(fabsf(half) - 1.0F), 2.0F, count);
  count += __saturatef(fabsf(half) - 2.0F);
  return (__float_as_uint(count) & 7) | (__float_as_uint(half) >> 31 << 3);
}

/// Codes saturate, and i8 takes NaN to 0.
template <class T>
__device__ inline T from_float(float value) {
  if constexpr (kSame<T, f32>) {
    return value;
  } else if constexpr (kSame<T, e4m3>) {
    return {static_cast<u8>(pack_fp8_pair<T>(value, 0.0F))};
  } else if constexpr (kSame<T, i8>) {
    i32 code;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(value));
    return static_cast<i8>(code);
  } else {
    return {static_cast<u16>(pack_pair<T>(value, 0.0F))};
  }
}

}  // namespace narrowgauge::device
