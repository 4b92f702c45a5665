#pragma once

#include "linear_algebra_params.h"
#include "numbers.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

/// A lane is a column, and the warps share out the rows.
template <class Config>
struct MeasureColumns {
  using Params = MeasureColumnsParams;
  using T = typename Config::T;
  static constexpr int kWarps = 32;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;
  static_assert(Params::kBlockColumns == kWarpSize);

  struct Measures {
    float magnitudes;
    float squares;
    float least;
    float greatest;

    __device__ void include(const Measures& other) {
      magnitudes += other.magnitudes;
      squares += other.squares;
      least = fminf(least, other.least);
      greatest = fmaxf(greatest, other.greatest);
    }
  };

  static __device__ void run(const Params& params) {
    __shared__ Measures shares[kWarps][kWarpSize];
    allow_next_kernel();
    wait_for_previous_kernel();
    const int warp = warp_index();
    const int column = blockIdx.x * kWarpSize + lane_index();
    const bool exists = column < params.columns;

    Measures own = {};
    if (exists) {
      own = {0, 0, params.least[column], params.greatest[column]};
#pragma unroll 8
      for (i64 row = warp; row < params.rows; row += kWarps) {
        const float x = to_float(params.input.row<T>(row)[column]);
        own.include({fabsf(x), x * x, x, x});
      }
    }
    shares[warp][lane_index()] = own;
    __syncthreads();

    if (exists && warp == 0) {
#pragma unroll 4
      for (int other = 1; other < kWarps; ++other) {
        own.include(shares[other][lane_index()]);
      }
      params.magnitudes[column] += own.magnitudes;
      params.squares[column] += own.squares;
      params.least[column] = own.least;
      params.greatest[column] = own.greatest;
    }
  }
};

template <class Config>
struct GatherSymmetric {
  using Params = GatherSymmetricParams;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 8;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const int row = blockIdx.x;
    const int first = row - row % params.width;
    const int a = params.order[row];
    for (int column = threadIdx.x; column < params.width; column += kThreads) {
      float value = 0;
      if (first + column < params.size) {
        const int b = params.order[first + column];
        const float element = params.upper.row<float>(min(a, b))[max(a, b)];
        value = __fmul_rn(element, params.factors[a] * params.factors[b]);
      }
      params.output.row<float>(row)[column] =
          first + column == row ? value + params.damping : value;
    }
  }
};

/// Every warp factorises the diagonal block for itself, with a column in each lane, and puts a
/// second column of each lane through the same eliminations. No warp waits for another.
template <class Config>
struct FactorRows {
  using Params = FactorRowsParams;
  static constexpr int kThreads = Params::kBlockColumns;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const int lane = lane_index();
    const int index = blockIdx.x * kThreads + threadIdx.x;
    const int column = params.rows + index;

    // A short block is padded with the identity.
    float diagonal[kWarpSize];
    float own[kWarpSize];
#pragma unroll
    for (int row = 0; row < kWarpSize; ++row) {
      const float* given = params.matrix.row<float>(row);
      const float padding = row == lane ? 1 : 0;
      diagonal[row] = row <= lane && lane < params.rows ? given[lane] : padding;
      own[row] = row < params.rows && column < params.size ? given[column] : 0;
    }

#pragma unroll
    for (int row = 0; row < kWarpSize; ++row) {
      const float pivot = __shfl_sync(kWholeWarp, diagonal[row], row);
      const float lane_multiple = diagonal[row] / pivot;
#pragma unroll
      for (int below = row + 1; below < kWarpSize; ++below) {
        const float multiple = __shfl_sync(kWholeWarp, lane_multiple, below);
        diagonal[below] = fmaf(-multiple, diagonal[row], diagonal[below]);
        own[below] = fmaf(-multiple, own[row], own[below]);
      }

      if (index == row && row < params.rows) {
        params.pivots[row] = pivot;
      }
      if (index > row && index < params.rows) {
        params.matrix.row<float>(index)[row] = lane_multiple;
      }
      if (row < params.rows && column < params.size) {
        params.matrix.row<float>(row)[column] = own[row] / sqrtf(pivot);
        params.matrix.row<float>(column)[row] = own[row] / pivot;
      }
    }
  }
};

}  // namespace narrowgauge::device
