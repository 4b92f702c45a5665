#pragma once

#include "stream_k.cuh"
#include "tile_epilogue.cuh"
#include "wgmma_loops.cuh"

namespace narrowgauge::device {

/// The product for many rows, on Hopper. It computes the transpose, so that weights are the operand
/// that may come from registers and tokens the one whose width is free.
///
/// Thread blocks are persistent. One thread copies weights and one copies activations into a ring;
/// `kGroups` warp groups multiply and store. The blocks of a cluster take neighbouring token tiles
/// and share each copy of the weights.
template <class Config>
class WgmmaMatmul {
  using Format = WeightFormat<Config>;
  using Shared = Stages<Config>;
  using Loop = WgmmaLoop<Config>;

  static constexpr int kTokens = Config::kTokens;
  static constexpr int kPanels = Config::kPanels;
  static constexpr int kCluster = Config::kCluster;
  static constexpr int kConsumerWarps = Config::kGroups * kGroupWarps;

  /// The producers can give up registers only as a whole warp group.
  static constexpr bool kTradesRegisters = Config::kConsumerRegisters > 0;
  static constexpr int kProducerWarps = kTradesRegisters ? kGroupWarps : 2;

 public:
  using Params = WgmmaMatmulParams;
  static constexpr int kThreads = (kConsumerWarps + kProducerWarps) * kWarpSize;
  static constexpr int kBlocksPerSm = Config::kBlocksPerSm;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    Shared::start().initialize(/*producers=*/2, kConsumerWarps);

    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      if constexpr (kTradesRegisters) {
        shrink_registers_to<Config::kProducerRegisters>();
      }
      if (warp == kConsumerWarps && lane_index() == 0) {
        copy_weights(params);
      } else if (warp == kConsumerWarps + 1 && lane_index() == 0) {
        copy_activations(params);
      }
    } else {
      if constexpr (kTradesRegisters) {
        grow_registers_to<Config::kConsumerRegisters>();
      }
      consume(params, warp);
    }

    // A block must not leave while another can still signal its barriers.
    if constexpr (kCluster > 1) {
      synchronize_cluster<kCluster>();
    }
  }

 private:
  static __device__ int worker() { return blockIdx.x / kCluster; }
  static __device__ int rank() { return blockIdx.x % kCluster; }

  static __device__ Segments segments_of(const Params& params) {
    return Segments(params.schedule, params.weight.blocks, worker(), gridDim.x / kCluster);
  }

  static __device__ int first_token_of(TilePlace place) {
    return (place.token_tile * kCluster + rank()) * kTokens;
  }

  /// Weights are constant, so the ring fills with them while the previous kernel still runs.
  static __device__ void copy_weights(const Params& params) {
    const WeightParams& weight = params.weight;
    auto ring = Shared::start();
    Segments segments = segments_of(params);
    for (Segment segment; segments.next(segment);) {
      const int first_panel =
          place_of(segment.tile, params.schedule).channel_tile * Shared::kTilePanels;
#pragma unroll 1
      for (int i = 0; i < segment.blocks; ++i, ring.advance()) {
        const Barrier filled = ring.begin_filling(Shared::kWeightBytes);
#pragma unroll
        for (int own = 0; own < Shared::kTilePanels / kCluster; ++own) {
          // Past the last panel, that one is read again; the epilogue drops the results.
          const int panel = own * kCluster + rank();
          const u32 source_panel = min(first_panel + panel, weight.panels - 1);
          const u64 tile = source_panel * weight.blocks + segment.first_block + i;
          copy_bulk<kCluster>(shared_address(Shared::weights(ring.stage(), panel)),
                              weight.tiles + tile * Format::kTileBytes, Format::kTileBytes, filled);
        }
      }
    }
  }

  static __device__ void copy_activations(const Params& params) {
    prefetch_tensor_map(params.activations);
    auto ring = Shared::start();
    Segments segments = segments_of(params);
    for (Segment segment; segments.next(segment);) {
      const int first_token = first_token_of(place_of(segment.tile, params.schedule));
      wait_for_previous_kernel();
#pragma unroll 1
      for (int i = 0; i < segment.blocks; ++i, ring.advance()) {
        const Barrier filled = ring.begin_filling(Shared::kActivationBytes);
        const u32 destination = shared_address(Shared::activations(ring.stage()));
#pragma unroll
        for (int box = 0; box < Shared::kBoxes; ++box) {
          const int line = (segment.first_block + i) * Shared::kBoxes + box;
          copy_box(destination + box * Shared::kBoxBytes, params.activations,
                   {.row = first_token, .column_byte = line * kLineBytes}, filled);
        }
      }
    }
  }

  static __device__ void consume(const Params& params, int warp) {
    wait_for_previous_kernel();
    Loop loop(warp);
    Segments segments = segments_of(params);
    for (Segment segment; segments.next(segment);) {
      typename Loop::Sums sums;
      loop.run(sums, segment.blocks);
      const bool is_whole = segment.blocks == params.weight.blocks;
      if (is_whole || add_up(sums, meeting_for(params, segment.tile, warp))) {
        store(params, sums, place_of(segment.tile, params.schedule), warp);
      }
      __syncwarp();
    }
  }

  /// Tile + worker numbers the segments, since one or both grow from each segment to the next.
  static __device__ Meeting meeting_for(const Params& params, int tile, int warp) {
    constexpr int kWarpWords = sizeof(typename Loop::Sums) / sizeof(Words) * kWarpSize;
    constexpr int kWorkerWarps = kCluster * kConsumerWarps;
    const int first_worker = tile * params.weight.blocks / params.schedule.share;
    const int last_worker = ((tile + 1) * params.weight.blocks - 1) / params.schedule.share;
    const int seat = rank() * kConsumerWarps + warp;
    const int first_part = (tile + first_worker) * kWorkerWarps + seat;
    return {.parts = reinterpret_cast<Words*>(params.partial_sums) + first_part * kWarpWords,
            .stride = kWorkerWarps * kWarpWords,
            .own_part = worker() - first_worker,
            .part_count = last_worker - first_worker + 1,
            .arrivals = params.arrivals + tile * kWorkerWarps + seat};
  }

  static __device__ void store(const Params& params, const typename Loop::Sums& sums,
                               TilePlace place, int warp) {
    const int first_panel = place.channel_tile * Shared::kTilePanels + warp / kGroupWarps * kPanels;
    const int channel_in_panel = warp % kGroupWarps * kStripChannels + lane_index() / 4 * 2;
    const TileEpilogue<Config> epilogue(params.epilogue, first_token_of(place));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      epilogue.store(sums[panel], (first_panel + panel) * kPanelChannels + channel_in_panel);
    }
  }
};

}  // namespace narrowgauge::device
