#pragma once

#include "split_epilogue.cuh"
#include "tile_epilogue.cuh"

namespace narrowgauge::device {

/// The product for many rows, on Hopper. It computes the transpose, so that weights are the operand
/// that may come from registers and tokens the one whose width is free.
///
/// One thread copies weights and one copies activations into a ring; the consumers multiply and
/// store. With enough tiles, blocks are persistent and take them whole. With `kSplit`, a cluster
/// has one tile and shares out its K.
template <class Config>
class WgmmaMatmul {
  using Format = WeightFormat<Config>;
  using Team = Consumers<Config>;
  using Shared = Stages<Config>;
  using Loop = WgmmaLoop<Config>;
  using Finish = Select<Config::kSplit != 0, SplitEpilogue<Config>, TileEpilogue<Config>>;

 public:
  using Params = WgmmaMatmulParams;
  /// The producers are a whole warp group, because only a group can give up its registers.
  static constexpr int kThreads = Team::kThreads + kGroupWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    Shared::start().initialize(/*producers=*/2, Team::kSliceWarps);

    const int warp = warp_index();
    if (warp >= Team::kWarps) {
      if constexpr (kTradesRegisters) {
        shrink_registers_to<kProducerRegisters>();
      }
      if (warp == Team::kWarps && lane_index() == 0) {
        copy_weights(params);
      } else if (warp == Team::kWarps + 1 && lane_index() == 0) {
        copy_activations(params);
      }
    } else {
      if constexpr (kTradesRegisters) {
        grow_registers_to<kConsumerRegisters>();
      }
      consume(params, Team(warp));
    }
  }

 private:
  static constexpr int kConsumerGroups = Team::kWarps / kGroupWarps;
  static constexpr bool kTradesRegisters = kConsumerGroups > 1;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = kConsumerGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      kLaunchRegisters + (kLaunchRegisters - kProducerRegisters) / kConsumerGroups;

  /// A thread block's work on one tile: `blocks` along K, from `first_block`.
  struct Job {
    TileCorner corner;
    int first_block;
    int blocks;
  };

  /// Tiles are numbered through a band of token tiles at a time, so that those running together
  /// share both operands in L2.
  static __device__ TileCorner corner_of(u32 tile, const TileGrid& grid) {
    const u32 band_tiles = grid.band * grid.channel_tiles;
    const u32 band_start = tile / band_tiles * grid.band;
    const u32 height = min(grid.band, grid.token_tiles - band_start);
    const u32 in_band = tile % band_tiles;
    return {.channel = static_cast<int>(in_band / height) * Team::kTileChannels,
            .token = static_cast<int>(band_start + in_band % height) * Config::kTokens};
  }

  template <class Work>
  static __device__ void for_each_job(const Params& params, Work work) {
    const int blocks = params.weight.blocks;
    if constexpr (Config::kSplit) {
      const int first = blocks * rank_in_cluster() / cluster_size();
      const int end = blocks * (rank_in_cluster() + 1) / cluster_size();
      work(Job{corner_of(cluster_index(), params.grid), first, end - first});
    } else {
      const u32 tiles = params.grid.channel_tiles * params.grid.token_tiles;
#pragma unroll 1
      for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        work(Job{corner_of(tile, params.grid), 0, blocks});
      }
    }
  }

  /// Weights are constant, so the ring fills with them while the previous kernel still runs.
  static __device__ void copy_weights(const Params& params) {
    const WeightParams& weight = params.weight;
    auto ring = Shared::start();
    for_each_job(params, [&](Job job) {
      const int first_panel = job.corner.channel / kPanelChannels;
#pragma unroll 1
      for (int block = job.first_block; block < job.first_block + job.blocks; ++block) {
        const Barrier filled = ring.begin_filling(Shared::kWeightBytes);
#pragma unroll
        for (int panel = 0; panel < Team::kTilePanels; ++panel) {
          // Past the last panel, that one is read again; the epilogue drops the results.
          const u32 tile = min(first_panel + panel, weight.panels - 1) * weight.blocks + block;
          copy_bulk(shared_address(Shared::weights(ring.stage(), panel)),
                    weight.tiles + u64{tile} * Format::kTileBytes, Format::kTileBytes, filled);
        }
        ring.advance();
      }
    });
  }

  static __device__ void copy_activations(const Params& params) {
    prefetch_tensor_map(params.activations);
    auto ring = Shared::start();
    for_each_job(params, [&](Job job) {
      wait_for_previous_kernel();
#pragma unroll 1
      for (int block = job.first_block; block < job.first_block + job.blocks; ++block) {
        const Barrier filled = ring.begin_filling(Shared::kActivationBytes);
        const u32 destination = shared_address(Shared::activations(ring.stage()));
#pragma unroll
        for (int box = 0; box < Shared::kBoxes; ++box) {
          const int column_byte = (block * Shared::kBoxes + box) * kLineBytes;
          copy_box(destination + box * Shared::kBoxBytes, params.activations,
                   {.row = job.corner.token, .column_byte = column_byte}, filled);
        }
        ring.advance();
      }
    });
  }

  static __device__ void consume(const Params& params, Team team) {
    Loop loop(team);
    for_each_job(params, [&](Job job) {
      wait_for_previous_kernel();
      const Finish epilogue(params.epilogue, job.corner);
      typename Loop::Sums sums;
      loop.run(sums, ceil_div(job.blocks - team.slice, Config::kSlices));
      epilogue.store(sums, team);
      // Lets the compiler keep the main loop's addresses in uniform registers.
      __syncwarp();
    });
  }
};

}  // namespace narrowgauge::device
