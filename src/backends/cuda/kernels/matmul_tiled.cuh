#pragma once

#include "mma_loop.cuh"
#include "producers.cuh"
#include "split_epilogue.cuh"
#include "tile_epilogue.cuh"
#include "wgmma_loop.cuh"

namespace narrowgauge::device {

/// The product for many rows. Unless `kTokenRows`, it computes the transpose, so that weights are
/// the operand that may come from registers and tokens the one whose width is free.
///
/// Producers fill a ring; consumers multiply and store. With enough tiles, blocks are persistent
/// and take them whole. With `kSplit`, a cluster has one tile and shares out its K. On Hopper that
/// is TMA and `wgmma`; `kPortable` does the same with what sm_80 has.
template <class Config>
class TiledMatmul {
  static constexpr bool kPortable = Config::kPortable != 0;

  using Team = Consumers<Config>;
  using Peers = typename Team::Peers;
  using Producer = Select<kPortable, PortableProducer<Config>, BulkProducer<Config>>;
  using Loop = Select<kPortable, MmaLoop<Config>, WgmmaLoop<Config>>;
  using Finish = Select<Config::kSplit != 0, SplitEpilogue<Config>, TileEpilogue<Config>>;

 public:
  using Params = TiledMatmulParams;
  /// The producers are a whole warp group, because only a group can give up its registers.
  static constexpr int kThreads = Team::kThreads + kGroupWarps * kWarpSize;
  static constexpr int kBlocksPerSm = 1;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    typename Stages<Config>::template Cursor<>().initialize(Producer::kArrivals, Team::kSliceWarps);

    const int warp = warp_index();
    if (warp >= Team::kWarps) {
      if constexpr (kTradesRegisters) {
        shrink_registers_to<kProducerRegisters>();
      }
      Producer::run(params, warp - Team::kWarps, [&](auto work) { for_each_job(params, work); });
    } else {
      if constexpr (kTradesRegisters) {
        grow_registers_to<kConsumerRegisters>();
      }
      consume(params, Team(warp));
    }
  }

 private:
  static constexpr int kConsumerGroups = Team::kWarps / kGroupWarps;
  static constexpr bool kTradesRegisters = !kPortable && kConsumerGroups > 1;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = kConsumerGroups == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters =
      kLaunchRegisters + (kLaunchRegisters - kProducerRegisters) / kConsumerGroups;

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
    const int blocks = params.matmul.weight.blocks;
    if constexpr (Config::kSplit) {
      const int first = blocks * Peers::rank() / Peers::size();
      const int end = blocks * (Peers::rank() + 1) / Peers::size();
      work(Job{corner_of(Peers::index(), params.grid), first, end - first});
    } else {
      const u32 tiles = params.grid.channel_tiles * params.grid.token_tiles;
#pragma unroll 1
      for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        work(Job{corner_of(tile, params.grid), 0, blocks});
      }
    }
  }

  static __device__ void consume(const Params& params, Team team) {
    Loop loop(team);
    for_each_job(params, [&](Job job) {
      wait_for_previous_kernel();
      const Finish epilogue(params.matmul.epilogue, job.corner);
      typename Team::Sums sums;
      loop.run(sums, ceil_div(job.blocks - team.slice, Config::kSlices));
      Team::Layout::arrange(sums);
      epilogue.store(sums, team);
      // Lets the compiler keep the main loop's addresses in uniform registers.
      __syncwarp();
    });
  }
};

}  // namespace narrowgauge::device
