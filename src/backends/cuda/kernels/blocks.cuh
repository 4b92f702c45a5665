#pragma once

#include "numbers.cuh"
#include "threads.cuh"

// Cooperation of a whole block, and between the blocks of a launch. All threads must take part.
namespace narrowgauge::device {

/// True in the last of `blocks` blocks to arrive, which then sees all that the others wrote before
/// they arrived. The counter starts at zero and ends at zero.
__device__ inline bool arrives_last(u32* counter, u32 blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(blocks - 1)
                 : "memory");
    last = before == blocks - 1;
  }
  return __syncthreads_or(last) != 0;
}

/// Combines one integer from each thread of the largest block there is; all get the result.
template <class Combine>
__device__ inline u64 reduce_full_block(u64 value, Combine combine) {
  const auto over_warp = [combine](u64 mine) {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      mine = combine(mine, __shfl_xor_sync(kWholeWarp, mine, distance));
    }
    return mine;
  };
  __shared__ u64 of_warp[kWarpSize];
  value = over_warp(value);
  __syncthreads();  // The previous call's values may still be in use.
  if (lane_index() == 0) {
    of_warp[threadIdx.x / kWarpSize] = value;
  }
  __syncthreads();
  return over_warp(of_warp[lane_index()]);
}

struct PrefixSum {
  /// Over the threads before this one.
  int before;
  int total;
};

template <int kThreads>
__device__ inline PrefixSum prefix_sum(int value) {
  const int up_to_lane = sum_up_to_lane(value);
  __shared__ int of_warp[kThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  __syncthreads();  // The previous call's values may still be in use.
  if (lane_index() == kWarpSize - 1) {
    of_warp[warp] = up_to_lane;
  }
  __syncthreads();

  const int warp_total = lane_index() < kThreads / kWarpSize ? of_warp[lane_index()] : 0;
  const int before_warp = __reduce_add_sync(kWholeWarp, lane_index() < warp ? warp_total : 0);
  return {.before = before_warp + up_to_lane - value,
          .total = __reduce_add_sync(kWholeWarp, warp_total)};
}

/// Combines each of `values` over each team of `kTeamWarps` neighbouring warps; all of the team get
/// the results.
template <int kThreads, int kTeamWarps, int kCount, class Combine>
__device__ inline Vector<float, kCount> reduce_teams(Vector<float, kCount> values,
                                                     Combine combine) {
  __shared__ Vector<float, kCount> of_warp[kThreads / kWarpSize];
  __syncthreads();  // The previous call's values may still be in use.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = reduce_lanes(values[i], combine);
  }
  const u32 warp = threadIdx.x / kWarpSize;
  if (lane_index() == 0) {
    of_warp[warp] = values;
  }
  __syncthreads();

  const Vector<float, kCount>* const team = of_warp + warp / kTeamWarps * kTeamWarps;
  values = team[0];
#pragma unroll
  for (int member = 1; member < kTeamWarps; ++member) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = combine(values[i], team[member][i]);
    }
  }
  return values;
}

}  // namespace narrowgauge::device
