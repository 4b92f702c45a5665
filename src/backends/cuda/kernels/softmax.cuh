#pragma once

#include "numbers.cuh"

namespace narrowgauge::device {

__device__ inline float minus_infinity() {
  return __uint_as_float(0xFF800000);
}

/// Within two units in the last place; exactly zero at minus infinity.
__device__ inline float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ inline float sigmoid(float x) {
  return 1.0F / (1.0F + expf(-x));
}

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ u64 operator()(u64 a, u64 b) const { return max(a, b); }
};

/// A softmax in base 2 over exponents that arrive in parts. Weights are relative to the largest
/// exponent so far.
struct alignas(8) RunningSoftmax {
  float largest = minus_infinity();
  float sum = 0;

  /// What to subtract from an exponent. While all are masked, `largest` itself would give NaN.
  __device__ float offset() const { return largest == minus_infinity() ? 0.0F : largest; }

  /// Makes room for `exponent`. Returns the factor by which all earlier weights have shrunk.
  __device__ float raise(float exponent) {
    const float before = largest;
    largest = fmaxf(largest, exponent);
    const float factor = fast_exp2(before - offset());
    sum *= factor;
    return factor;
  }
};

}  // namespace narrowgauge::device
