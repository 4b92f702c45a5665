#pragma once

#include "attention_line.cuh"
#include "attention_merge_params.h"
#include "attention_output.cuh"

// In place of `finish_tile`, for tiles whose results are so wide that one block would take longer
// to merge their parts than all the others took to make them. A second launch shares out that work.
namespace narrowgauge::device {

/// By every block of the first launch, before its first piece.
__device__ inline void clear_split_tile(SplitTile* split_tiles) {
  if (threadIdx.x == 0) {
    split_tiles[block_on_lines()] = {};
  }
}

/// By the block's first `kThreads`; see `store_results`.
template <class T, int kThreads, int kRows, int kChannels, class Tile, class Results>
__device__ inline void finish_or_leave_part(const Tile& tile, SplitTile* split_tiles,
                                            Results results) {
  if (tile.splits == 1) {
    store_results<T, kThreads>(tile, results);
    return;
  }
  store_part<kRows, kChannels>(tile, results);
  if (tile.meeting.part == 0 && threadIdx.x == 0) {
    const TilePlace place = {tile.sequence, tile.first_row / kRows, tile.head};
    split_tiles[block_on_lines()] = {place, tile.meeting.first_part, tile.splits};
  }
}

/// Merges parts in the order of their keys, so that every run gives the same bits.
template <class Config>
class MergeParts {
 public:
  using Params = MergeParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerSm = Params::kBlocksPerSm;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const int first = params.blocks * blockIdx.y / gridDim.y;
    const int end = params.blocks * (blockIdx.y + 1) / gridDim.y;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int block = first; block < end; ++block) {
      if (const SplitTile split = params.split_tiles[block]; split.parts > 0) {
        merge_row(params.attention, split, blockIdx.x);
      }
    }
  }

 private:
  using Tile = AttentionTile<Config, Config::kRows, Config::kKeys>;
  using Parts = Partials<Config::kRows, Config::kChannels>;
  static_assert(Config::kChannels <= 4 * kThreads);

  static __device__ void merge_row(const AttentionParams& params, const SplitTile& split, int row) {
    const Tile tile(params, split.place);
    if (row >= tile.rows) {
      return;
    }
    const Parts parts = Parts{params.partials}.from(split.first_part);
    const int channel = 4 * threadIdx.x;
    PartialQuad quad;
    if (channel < Config::kChannels) {
      quad = parts.template merged<8>(split.parts, row, channel);
    }
    store_results<typename Config::Element, kThreads>(tile, [&](auto take) {
      take(row, quad.softmax, Quads<1>{channel, {quad.sums}});
    });
  }
};

}  // namespace narrowgauge::device
