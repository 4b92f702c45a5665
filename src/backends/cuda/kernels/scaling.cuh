#pragma once

#include "packed.cuh"
#include "prologue_params.h"
#include "threads.cuh"

// The arithmetic of ops/scaling.h, to the bit. Products that meet a sum are `__fmul_rn`, which the
// compiler never fuses.
namespace narrowgauge::device {

template <class Element>
constexpr float kLargestCode = kSame<Element, i8>     ? 127.0F
                               : kSame<Element, i4>   ? 7.0F
                               : kSame<Element, e4m3> ? 448.0F
                               : kSame<Element, e5m2> ? 57344.0F
                                                      : 6.0F;

/// What the largest magnitude of a row is taken to be at least.
constexpr float kMagnitudeFloor = 1e-6F;
constexpr float kLargestHalf = 65504.0F;
constexpr float kSmallestHalf = 0x1p-24F;

__device__ inline float at_least(float value, float low) {
  return MaxOrNan()(value, low);
}

__device__ inline float at_most(float value, float high) {
  return MinOrNan()(value, high);
}

__device__ inline float given_number(const ScalingParams& params, i64 index = 0) {
  return params.given == nullptr ? params.given_value : params.given[index];
}

template <int kCount>
__device__ inline Floats<kCount> multiply_all(Floats<kCount> values, float multiplier) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = __fmul_rn(values[i], multiplier);
  }
  return values;
}

/// Quotients that round to the same codes as true ones. These are the steps of the card's own
/// division, with one reciprocal and one check of the range for all the values. They give the true
/// quotient except beyond 2^40, where every code saturates, and below 2^-40, where every code is 0.
/// A divisor of 0 gives zeros.
template <int kCount>
__device__ inline Floats<kCount> divide_all(Floats<kCount> values, float divisor) {
  if (!(divisor >= 0x1p-60F && divisor <= 0x1p60F)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = divisor == 0.0F ? 0.0F : values[i] / divisor;
    }
    return values;
  }
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
  reciprocal = fmaf(reciprocal, fmaf(-divisor, reciprocal, 1.0F), reciprocal);
  const float limit = divisor * 0x1p40F;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float value = at_most(at_least(values[i], -limit), limit);
    const float estimate = __fmul_rn(value, reciprocal);
    const float excess = fmaf(estimate, divisor, -value);
    values[i] = fmaf(excess, -reciprocal, estimate);
  }
  return values;
}

/// The one scale of a row or a tensor, and how values become codes under it.
template <class Element, class Scaling, bool kZeroPoint>
struct RowScale {
  static constexpr bool kDivides = kSame<Scaling, Bounded> || kSame<Scaling, GivenDivisor> ||
                                   (kZeroPoint && kSame<Scaling, Computed>);
  static constexpr float kLargestFp8Multiplier = 448.0F * 512.0F;

  float scale = 1.0F;
  float multiplier = 1.0F;
  i32 zero = 0;

  static __device__ RowScale of_given(float given, i32 zero_point) {
    return {.scale = kDivides ? given : 1.0F / given,
            .multiplier = given,
            .zero = kZeroPoint ? zero_point : 0};
  }

  /// `largest` has had its floor or its bound.
  static __device__ RowScale of_largest(float largest) {
    RowScale row = {.scale = largest / kLargestCode<Element>,
                    .multiplier = kLargestCode<Element> / largest};
    if constexpr (kSame<Element, e4m3>) {
      row.scale = at_least(row.scale, 1.0F / kLargestFp8Multiplier);
      row.multiplier = at_most(row.multiplier, kLargestFp8Multiplier);
    }
    return row;
  }

  static __device__ RowScale of_range(float least, float greatest) {
    const float largest = at_least(fabsf(least), fabsf(greatest));
    if (!isfinite(largest)) {
      return {.scale = __uint_as_float(0x7FFFFFFF)};
    }
    const float scale = fmaxf(fmaxf(greatest - least, largest / 16.0F), 1e-6F) / 255.0F;
    return {.scale = scale, .zero = __float2int_rn(-128.0F - least / scale)};
  }

  template <int kCount>
  __device__ Packed<Element, kCount> encode(Floats<kCount> values) const {
    values = kDivides ? divide_all(values, scale) : multiply_all(values, multiplier);
    return Packed<Element, kCount>::of([&](int i) {
      return kZeroPoint ? rintf(values[i]) + static_cast<float>(zero) : values[i];
    });
  }
};

/// The outer scale of blocks. `number` is the given one, or the largest magnitude under the scale.
template <class Element, class Scaling>
__device__ inline float outer_scale_of(float number) {
  if constexpr (kSame<Scaling, GivenDivisor>) {
    return number;
  } else if constexpr (kSame<Scaling, GivenMultiplier>) {
    return 1.0F / number;
  } else {
    return at_least(number / (kLargestCode<Element> * kLargestCode<e4m3>), 0x1p-117F);
  }
}

/// The scale of one block, and how its values become codes.
template <class Element, class Scale, bool kHasOuter>
class BlockScale {
 public:
  __device__ BlockScale(float largest, float outer, const ScalingParams& params)
      : outer_(kHasOuter ? outer : 1.0F), stored_(scale_of(largest, params)) {}

  __device__ Scale stored() const { return stored_; }

  __device__ float value() const {
    if constexpr (kSame<Scale, e4m3>) {
      return decode<e4m3>(stored_.bits);
    } else {
      return to_float(stored_);
    }
  }

  template <int kCount>
  __device__ Floats<kCount> quotients(Floats<kCount> values) const {
    if constexpr (kSame<Scale, e8m0> && !kHasOuter) {
      // The reciprocal of a power of two is exact, and NaN stays NaN.
      return multiply_all(values, to_float(e8m0{static_cast<u8>(254 - stored_.bits)}));
    } else {
      return divide_all(values, __fmul_rn(value(), outer_));
    }
  }

 private:
  static constexpr u32 kInfinity = 0x7F800000;
  static constexpr u32 kMantissa = 0x007FFFFF;

  __device__ Scale scale_of(float largest, const ScalingParams& params) const {
    const float span = kLargestCode<Element> * outer_;
    if constexpr (kSame<Scale, e8m0>) {
      return exponent_of(largest / outer_, params.carry_mantissa);
    } else if constexpr (kSame<Scale, e4m3>) {
      return from_float<e4m3>(at_least(largest / span, 0x1p-9F));
    } else {
      float scale = at_least(largest, 1e-10F) / span;
      if (params.powers_of_two && isfinite(scale)) {
        scale = __uint_as_float((__float_as_uint(scale) + kMantissa) & kInfinity);
      }
      if constexpr (kSame<Scale, f16>) {
        scale = at_most(at_least(scale, kSmallestHalf), kLargestHalf);
      }
      return from_float<Scale>(scale);
    }
  }

  static __device__ e8m0 exponent_of(float largest, u32 carry_mantissa) {
    const u32 bits = __float_as_uint(largest) & (kInfinity | kMantissa);
    const int largest_exponent = (__float_as_uint(kLargestCode<Element>) >> 23) - 127;
    const int exponent = (bits + (kMantissa + 1 - carry_mantissa)) >> 23;
    return {static_cast<u8>(bits >= kInfinity ? 0xFF : max(exponent - largest_exponent, 0))};
  }

  float outer_;
  Scale stored_;
};

}  // namespace narrowgauge::device
