#pragma once

#include "async_copy.cuh"
#include "linear_algebra_params.h"
#include "mma.cuh"

namespace narrowgauge::device {

/// The sums of this block.
class SumTile {
 public:
  static constexpr int kSize = AddProductsParams::kTile;

  __device__ explicit SumTile(const AddProductsParams& params) : params_(params) {}

  __device__ int first_row() const { return blockIdx.y * kSize; }
  __device__ int first_column() const { return blockIdx.x * kSize; }
  __device__ bool is_wanted() const { return !params_.upper || blockIdx.x >= blockIdx.y; }

  /// Each sum gets one addition, so its bits are fixed. An atomic one spares the wait for a load.
  __device__ void add(int tile_row, int tile_column, float product) const {
    const int row = first_row() + tile_row;
    const int column = first_column() + tile_column;
    if (row < params_.rows && column < params_.columns && (!params_.upper || column >= row)) {
      float* const sum = params_.sums.row<float>(row) + column;
      asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sum), "f"(params_.sign * product));
    }
  }

 private:
  const AddProductsParams& params_;
};

/// The part of a factor that meets one tile.
template <class T>
struct FactorStrip {
  StridedRows rows;
  i64 depth;
  int first;
  int extent;

  __device__ bool holds(i64 step, int index) const {
    return step < depth && first + index < extent;
  }
  __device__ const T* at(i64 step, int index) const { return rows.row<T>(step) + first + index; }
  __device__ T value_or_zero(i64 step, int index) const {
    return holds(step, index) ? *at(step, index) : T{};
  }
};

/// Each thread sums 8 x 8, as four squares of 4 x 4. The next stage waits in registers meanwhile.
template <class Config>
struct AddProductsFma {
  using Params = AddProductsParams;
  using T = typename Config::T;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;

  static constexpr int kSize = SumTile::kSize;
  static constexpr int kStageDepth = 16;
  static constexpr int kFetches = kStageDepth * kSize / kThreads;
  static constexpr int kOwn = 8;
  using Quad = Vector<float, 4>;
  using Stage = Quad[kStageDepth][kSize / 4];
  using Fetched = Vector<T, kFetches>;

  /// Where the `own`-th of a thread's rows or columns lies, given its place among 16.
  static __device__ int index_of(int place, int own) {
    return own / 4 * (kSize / 2) + place * 4 + own % 4;
  }

  static __device__ int fetched_step(int fetch) { return threadIdx.x / kSize * kFetches + fetch; }

  static __device__ Fetched fetch(const FactorStrip<T>& strip, i64 first_step) {
    Fetched values;
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      values[i] = strip.value_or_zero(first_step + fetched_step(i), threadIdx.x % kSize);
    }
    return values;
  }

  static __device__ void deposit(const Fetched& values, Stage& stage) {
    const int index = threadIdx.x % kSize;
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      stage[fetched_step(i)][index / 4][index % 4] = to_float(values[i]);
    }
  }

  static __device__ void run(const Params& params) {
    __shared__ Stage lefts[2];
    __shared__ Stage rights[2];
    allow_next_kernel();
    wait_for_previous_kernel();
    const SumTile tile(params);
    if (!tile.is_wanted()) {
      return;
    }
    const FactorStrip<T> left = {params.left, params.depth, tile.first_row(), params.rows};
    const FactorStrip<T> right = {params.right, params.depth, tile.first_column(), params.columns};
    const int down = threadIdx.x / 16;
    const int across = threadIdx.x % 16;

    float sums[kOwn][kOwn] = {};
    Fetched next_left = fetch(left, 0);
    Fetched next_right = fetch(right, 0);
    for (i64 first = 0, turn = 0; first < params.depth; first += kStageDepth, turn ^= 1) {
      deposit(next_left, lefts[turn]);
      deposit(next_right, rights[turn]);
      __syncthreads();
      next_left = fetch(left, first + kStageDepth);
      next_right = fetch(right, first + kStageDepth);
#pragma unroll
      for (int step = 0; step < kStageDepth; ++step) {
        const Quad a[2] = {lefts[turn][step][down], lefts[turn][step][down + 16]};
        const Quad b[2] = {rights[turn][step][across], rights[turn][step][across + 16]};
#pragma unroll
        for (int i = 0; i < kOwn * kOwn; ++i) {
          const int row = i / kOwn;
          const int column = i % kOwn;
          sums[row][column] =
              fmaf(a[row / 4][row % 4], b[column / 4][column % 4], sums[row][column]);
        }
      }
    }

#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      tile.add(index_of(down, i / kOwn), index_of(across, i % kOwn), sums[i / kOwn][i % kOwn]);
    }
  }
};

/// For 16-bit factors, whose products the tensor cores form exactly. Each of 2 x 4 warps sums
/// 64 x 32. Stages lie as in memory, and are transposed on their way into registers.
template <class Config>
struct AddProductsMma {
  using Params = AddProductsParams;
  using T = typename Config::T;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;

  static constexpr int kStages = 3;
  static constexpr int kStageDepth = 32;
  static constexpr int kChunk = 8;
  static constexpr int kRowChunks = SumTile::kSize / kChunk;
  /// A warp's part, in squares of 16 x 16.
  static constexpr int kDown = 4;
  static constexpr int kAcross = 2;
  using Chunk = Vector<T, kChunk>;

  struct Stage {
    Chunk chunks[kStageDepth][kRowChunks];

    /// Swizzled, so that eight steps of one chunk lie in different banks.
    __device__ Chunk& at(int step, int chunk) { return chunks[step][chunk ^ (step % 8)]; }

    __device__ void fill(const FactorStrip<T>& strip, i64 first_step) {
      const int chunk = threadIdx.x % kRowChunks;
      const int index = chunk * kChunk;
#pragma unroll
      for (int pass = 0; pass < kStageDepth * kRowChunks / kThreads; ++pass) {
        const int step = pass * (kThreads / kRowChunks) + threadIdx.x / kRowChunks;
        Chunk& target = at(step, chunk);
        if (strip.rows.is_aligned() && strip.holds(first_step + step, index + kChunk - 1)) {
          copy_async(shared_address(&target), strip.at(first_step + step, index));
          continue;
        }
#pragma unroll 1
        for (int i = 0; i < kChunk; ++i) {
          target[i] = strip.value_or_zero(first_step + step, index + i);
        }
      }
    }

    /// The `square`-th 16 indices at 16 steps, as the first operand of `mma`.
    __device__ Words load(int first_step, int square) {
      const int lane = lane_index();
      const int step = first_step + lane / 16 * 8 + lane % 8;
      return load_matrices_transposed(shared_address(&at(step, 2 * square + lane / 8 % 2)));
    }
  };

  static __device__ void run(const Params& params) {
    __shared__ Stage lefts[kStages];
    __shared__ Stage rights[kStages];
    allow_next_kernel();
    wait_for_previous_kernel();
    const SumTile tile(params);
    if (!tile.is_wanted()) {
      return;
    }
    const FactorStrip<T> left = {params.left, params.depth, tile.first_row(), params.rows};
    const FactorStrip<T> right = {params.right, params.depth, tile.first_column(), params.columns};
    const int top = warp_index() / 4 * kDown;
    const int side = warp_index() % 4 * kAcross;
    const int stages = ceil_div<i64>(params.depth, kStageDepth);
    const auto request = [&](int stage) {
      if (stage < stages) {
        lefts[stage % kStages].fill(left, i64{stage} * kStageDepth);
        rights[stage % kStages].fill(right, i64{stage} * kStageDepth);
      }
      close_copy_group();
    };

    float sums[kDown][2 * kAcross][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      request(stage);
    }
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      request(stage + kStages - 1);
#pragma unroll
      for (int step = 0; step < kStageDepth; step += 16) {
        Stage& columns = rights[stage % kStages];
        const Words b[kAcross] = {columns.load(step, side), columns.load(step, side + 1)};
#pragma unroll
        for (int down = 0; down < kDown; ++down) {
          const Words a = lefts[stage % kStages].load(step, top + down);
#pragma unroll
          for (int half = 0; half < 2 * kAcross; ++half) {
            mma<T>(sums[down][half], a, b[half / 2][half % 2], b[half / 2][half % 2 + 2]);
          }
        }
      }
    }

#pragma unroll
    for (int down = 0; down < kDown; ++down) {
#pragma unroll
      for (int half = 0; half < 2 * kAcross; ++half) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = (top + down) * 16 + i / 2 * 8 + lane_index() / 4;
          const int column = side * 16 + half * 8 + lane_index() % 4 * 2 + i % 2;
          tile.add(row, column, sums[down][half][i]);
        }
      }
    }
  }
};

}  // namespace narrowgauge::device
