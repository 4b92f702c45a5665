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

__device__ inline e4m3 round_to_e4m3(float value) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return {static_cast<u8>(pair)};
#else
  if (value != value) {
    return {0x7F};
  }
  // Scaled by 2^-120, fp32's exponent field is e4m3's. Adding a number whose last place is the
  // code's last place rounds the magnitude first.
  const float magnitude = fminf(fabsf(value), 448.0F);
  const float binade = __uint_as_float(__float_as_uint(fmaxf(magnitude, 0x1p-6F)) & 0x7F800000);
  const float carrier = binade * 0x1p20F;
  const float rounded = __fsub_rn(__fadd_rn(magnitude, carrier), carrier);
  const u32 sign = (__float_as_uint(value) >> 24) & 0x80;
  return {static_cast<u8>(sign | (__float_as_uint(rounded * 0x1p-120F) >> 20))};
#endif
}

/// Codes saturate, and i8 takes NaN to 0.
template <class T>
__device__ inline T from_float(float value) {
  if constexpr (kSame<T, f32>) {
    return value;
  } else if constexpr (kSame<T, e4m3>) {
    return round_to_e4m3(value);
  } else if constexpr (kSame<T, i8>) {
    i32 code;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(value));
    return static_cast<i8>(code);
  } else {
    return {static_cast<u16>(pack_pair<T>(value, 0.0F))};
  }
}

}  // namespace narrowgauge::device
