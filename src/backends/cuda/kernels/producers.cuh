#pragma once

#include "stage_copies.cuh"

// The warp group that fills the tiled matmul's ring. `for_each_job(work)` calls `work` on each of
// the thread block's jobs.
namespace narrowgauge::device {

/// Makes `Copies` for each job, and has them fill each stage as it becomes free. With `kWaits`,
/// that begins after the previous kernel has ended.
template <class Config, class Copies, bool kWaits, class Jobs>
__device__ inline void fill_ring(const TiledMatmulParams& params, Jobs for_each_job) {
  typename Stages<Config>::template Cursor<> ring;
  for_each_job([&](Job job) {
    if constexpr (kWaits) {
      wait_for_previous_kernel();
    }
    Copies copies(params, job);
#pragma unroll 1
    for (int block = job.first_block; block < job.first_block + job.blocks; ++block) {
      const Barrier filled = ring.wait_until_free();
      copies.copy(block, ring.stage(), filled);
      ring.advance();
    }
  });
}

/// On Hopper, one thread has the copy engine fetch weights and another activations. Each shares a
/// scheduler with consumers, so its instructions delay theirs.
template <class Config>
class BulkProducer {
 public:
  static constexpr int kArrivals = 2 + (Config::kTokenGroups ? kWarpSize : 0);
  /// Copying tokens' scales takes more, if it has to find its expert or the tile is of any width.
  static constexpr int kRegisters =
      Config::kTokenGroups && (Config::kExperts || !Config::kTokenRows) ? 40 : 24;

  template <class Jobs>
  static __device__ void run(const TiledMatmulParams& params, int warp, Jobs for_each_job) {
    if (warp == 0 && elect_one_lane()) {
      // Weights are constant, so the ring fills with them while the previous kernel still runs,
      // unless the schedule itself has had to wait.
      fill_ring<Config, BulkWeights<Config>, false>(params, for_each_job);
    } else if (warp == 1 && elect_one_lane()) {
      BulkActivations<Config>::prefetch_maps(params);
      fill_ring<Config, BulkActivations<Config>, true>(params, for_each_job);
    } else if (warp == 2 && Config::kTokenGroups) {
      fill_ring<Config, TokenScales, true>(params, for_each_job);
      wait_for_all_copies();
    }
  }

 private:
  struct TokenScales {
    __device__ TokenScales(const TiledMatmulParams& params, Job job) : scales(params, job) {}

    __device__ void copy(int block, Stage<Config> stage, Barrier filled) const {
      scales.copy(block, stage);
      filled.arrive_after_copies();
    }

    PiecewiseTokenScales<Config, kWarpSize> scales;
  };
};

/// All the group's threads copy 16 bytes at a time: everything before Hopper, and there the rows
/// that are gathered, which its copy engine cannot do.
template <class Config>
class PiecewiseProducer {
  static constexpr bool kBulkWeights = !Config::kPortable;

 public:
  static constexpr int kArrivals = kGroupThreads + (kBulkWeights ? 1 : 0);
  static constexpr int kRegisters = Config::kTokens <= 64 ? 40 : 56;

  template <class Jobs>
  static __device__ void run(const TiledMatmulParams& params, int /*warp*/, Jobs for_each_job) {
    fill_ring<Config, Copies, true>(params, for_each_job);
    wait_for_all_copies();
  }

 private:
  struct Copies {
    __device__ Copies(const TiledMatmulParams& params, Job job)
        : weights(params, job), activations(params, job), scales(params, job) {}

    __device__ void copy(int block, Stage<Config> stage, Barrier filled) {
      if constexpr (!kBulkWeights) {
        weights.copy(block, stage);
      } else if (threadIdx.x % kGroupThreads == 0) {
        weights.copy(block, stage, filled);
      }
      activations.copy(block, stage);
      scales.copy(block, stage);
      filled.arrive_after_copies();
    }

    Select<kBulkWeights, BulkWeights<Config>, PiecewiseWeights<Config>> weights;
    PiecewiseActivations<Config> activations;
    PiecewiseTokenScales<Config, kGroupThreads> scales;
  };
};

}  // namespace narrowgauge::device
