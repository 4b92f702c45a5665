#pragma once

#include "integers.h"

// Who a thread is, and how it cooperates with its warp and with neighbouring launches.
namespace narrowgauge::device {

constexpr int kWarpSize = 32;
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr u32 kWholeWarp = 0xFFFFFFFF;

__device__ inline int lane_index() {
  return threadIdx.x % kWarpSize;
}

/// The shuffle tells the compiler that the value is the same in every lane.
__device__ inline int warp_index() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

/// The larger, or NaN if either is.
struct MaxOrNan {
  __device__ float operator()(float a, float b) const {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
  }
};

struct MinOrNan {
  __device__ float operator()(float a, float b) const {
    float smaller;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
    return smaller;
  }
};

/// Combines over each run of `kLanes` neighbouring lanes; all of them get the result.
template <int kLanes = kWarpSize, class Combine>
__device__ inline float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

/// Over this lane and those before it.
template <class T>
__device__ inline T sum_up_to_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kWholeWarp, value, distance);
    value += lane_index() >= distance ? below : 0;
  }
  return value;
}

/// Lets the next launch start as soon as there is room for it.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns once the previous launch has ended and its writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace narrowgauge::device
