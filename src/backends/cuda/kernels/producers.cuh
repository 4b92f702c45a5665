#pragma once

#include "async_copy.cuh"
#include "matmul_params.h"
#include "stages.cuh"

// The warp group that fills the tiled matmul's ring. `for_each_job(work)` calls `work` on each of
// the thread block's jobs.
namespace narrowgauge::device {

/// Past the last panel, that one is read again; the epilogue drops the results.
template <class Format>
__device__ inline const u8* tile_at(const WeightParams& weight, int panel, int block) {
  const u32 tile = min(panel, weight.panels - 1) * weight.blocks + block;
  return weight.tiles + u64{tile} * Format::kTileBytes;
}

/// Calls `fill(job, block, stage, filled)` on each stage as it becomes free. With `kWaits`, the
/// first call comes after the previous kernel has ended.
template <class Config, bool kWaits, class Jobs, class Fill>
__device__ inline void fill_ring(Jobs for_each_job, Fill fill) {
  typename Stages<Config>::template Cursor<> ring;
  for_each_job([&](Job job) {
    if constexpr (kWaits) {
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int block = job.first_block; block < job.first_block + job.blocks; ++block) {
      const Barrier filled = ring.wait_until_free();
      fill(job, block, ring.stage(), filled);
      ring.advance();
    }
  });
}

/// `kThreads` threads copy a block's scale of each token.
template <class Config, int kThreads>
__device__ inline void copy_token_scales(const EpilogueParams& params, Job job, int block,
                                         Stage<Config> stage) {
  const float* scales = params.token_scales + block * params.group_stride;
  for (int row = threadIdx.x % kThreads; row < Config::kTokens; row += kThreads) {
    const int token = min(job.corner.token + row, params.tokens - 1);
    copy_word_async(shared_address(stage.token_scales() + row),
                    scales + token * params.token_stride);
  }
}

/// On Hopper, one thread has the copy engine fetch weights and another activations.
template <class Config>
struct BulkProducer {
  using Format = WeightFormat<Config>;
  using Shared = Stages<Config>;

  static constexpr int kArrivals = 2 + (Format::kTokenGroups ? kWarpSize : 0);

  template <class Jobs>
  static __device__ void run(const TiledMatmulParams& params, int warp, Jobs for_each_job) {
    if (warp == 0 && lane_index() == 0) {
      copy_weights(params.matmul.weight, for_each_job);
    } else if (warp == 1 && lane_index() == 0) {
      copy_activations(params.activations, for_each_job);
    } else if (warp == 2 && Format::kTokenGroups) {
      fill_ring<Config, true>(
          for_each_job, [&](Job job, int block, Stage<Config> stage, Barrier filled) {
            copy_token_scales<Config, kWarpSize>(params.matmul.epilogue, job, block, stage);
            filled.arrive_after_copies();
          });
      wait_for_all_copies();
    }
  }

 private:
  /// Weights are constant, so the ring fills with them while the previous kernel still runs.
  template <class Jobs>
  static __device__ void copy_weights(const WeightParams& weight, Jobs for_each_job) {
    constexpr int kPanels = Consumers<Config>::kTilePanels;
    constexpr int kPanelBytes = Config::kTokenRows ? Shared::kPanelBytes : Format::kTileBytes;
    fill_ring<Config, false>(
        for_each_job, [&](Job job, int block, Stage<Config> stage, Barrier filled) {
          filled.arrive_expecting(kPanels * kPanelBytes + Shared::kBlockScaleBytes);
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel) {
            const u8* tile =
                tile_at<Format>(weight, job.corner.channel / kPanelChannels + panel, block);
            copy_bulk(shared_address(stage.weights(panel)), tile, kPanelBytes, filled);
            if (Config::kTokenRows && panel % Config::kPanels == 0) {
              copy_bulk(shared_address(stage.block_scales(panel)), tile + kPanelBytes,
                        sizeof(Words), filled);
            }
          }
        });
  }

  template <class Jobs>
  static __device__ void copy_activations(const TensorMap& map, Jobs for_each_job) {
    prefetch_tensor_map(map);
    fill_ring<Config, true>(
        for_each_job, [&](Job job, int block, Stage<Config> stage, Barrier filled) {
          filled.arrive_expecting(Shared::kActivationBytes);
#pragma unroll
          for (int box = 0; box < Shared::kBoxes; ++box) {
            const int column_byte = (block * Shared::kBoxes + box) * kLineBytes;
            copy_box(shared_address(stage.activations()) + box * Shared::kBoxBytes, map,
                     {.row = job.corner.token, .column_byte = column_byte}, filled);
          }
        });
  }
};

/// From sm_80 on, all the group's threads copy 16 bytes at a time.
template <class Config>
struct PortableProducer {
  using Format = WeightFormat<Config>;
  using Shared = Stages<Config>;

  static constexpr int kThreads = kGroupWarps * kWarpSize;
  static constexpr int kArrivals = kThreads;

  template <class Jobs>
  static __device__ void run(const TiledMatmulParams& params, int /*warp*/, Jobs for_each_job) {
    fill_ring<Config, true>(
        for_each_job, [&](Job job, int block, Stage<Config> stage, Barrier filled) {
          copy_weights(params.matmul.weight, job, block, stage);
          copy_activations(params.matmul, job, block, stage);
          if constexpr (Format::kTokenGroups) {
            copy_token_scales<Config, kThreads>(params.matmul.epilogue, job, block, stage);
          }
          filled.arrive_after_copies();
        });
    wait_for_all_copies();
  }

 private:
  static __device__ void copy_weights(const WeightParams& weight, Job job, int block,
                                      Stage<Config> stage) {
    const int own = threadIdx.x % kThreads * sizeof(Words);
#pragma unroll
    for (int panel = 0; panel < Consumers<Config>::kTilePanels; ++panel) {
      const u8* tile = tile_at<Format>(weight, job.corner.channel / kPanelChannels + panel, block);
#pragma unroll
      for (int start = 0; start < Format::kTileBytes; start += kThreads * sizeof(Words)) {
        if (start + own < Format::kTileBytes) {
          copy_async(shared_address(stage.weights(panel)) + own + start, tile + own + start);
        }
      }
    }
  }

  static __device__ void copy_activations(const MatmulParams& params, Job job, int block,
                                          Stage<Config> stage) {
    constexpr int kRowPieces = Shared::kBoxes * kLineBytes / sizeof(Words);
    const int piece = threadIdx.x % kRowPieces;
    const int column_byte = (block * kRowPieces + piece) * sizeof(Words);
    const int bytes_left = params.input.columns * sizeof(typename Config::Input) - column_byte;
    const u8* column = params.input.values + (bytes_left > 0 ? column_byte : 0);
#pragma unroll
    for (int first = 0; first < Config::kTokens; first += kThreads / kRowPieces) {
      const int row = first + threadIdx.x % kThreads / kRowPieces;
      const int token = min(job.corner.token + row, params.epilogue.tokens - 1);
      copy_piece(stage.activations() + Shared::activation_offset(row, piece),
                 column + token * params.input.row_bytes, bytes_left);
    }
  }

  /// Up to 16 bytes, then zeros. `cp.async` would touch all 16, past the end of the last row.
  static __device__ void copy_piece(u8* destination, const u8* source, int bytes_left) {
    if (bytes_left <= 0 || bytes_left >= 16) {
      copy_or_zero_async(shared_address(destination), source, bytes_left > 0);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      destination[i] = i < bytes_left ? source[i] : 0;
    }
  }
};

}  // namespace narrowgauge::device
