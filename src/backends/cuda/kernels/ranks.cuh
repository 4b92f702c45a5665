#pragma once

#include "softmax.cuh"

namespace narrowgauge::device {

/// An integer that is ordered as the floats are. NaN ranks as minus infinity, and -0 as 0.
__device__ inline u32 rank_of(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(fmaxf(value, minus_infinity()), 0.0F));
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

__device__ inline float value_of_rank(u32 rank) {
  return __uint_as_float(rank >> 31 != 0 ? rank & 0x7FFFFFFF : ~rank);
}

}  // namespace narrowgauge::device
