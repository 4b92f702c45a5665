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
    __threadfence();
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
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
