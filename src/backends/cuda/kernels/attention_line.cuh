#pragma once

#include "attention_tile.cuh"

// Balancing a batch whose sequences differ in length, which only the device knows.
//
// The steps of all tiles lie in one line, sequence by sequence, and each block takes an equal share
// of it. A share is pieces of tiles, of which only the first and the last can be split. The cuts
// follow from the lengths alone, so every run merges the same parts in the same order.
//
// A sequence's tiles may be dealt out to several such lines, one for each layer of the grid. Their
// blocks then read the same keys at about the same time, and all but the first find them in L2.
namespace narrowgauge::device {

__device__ inline int block_on_lines() {
  return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

/// The pieces that this block has to do. Each warp works them out for itself, without a barrier.
template <class Tile>
class Share {
 public:
  __device__ explicit Share(const AttentionParams& params) : params_(params) {
    if (params.line.use != LineUse::never) {
      plan();
    }
  }

  /// Calls `work(tile)`. The parts of split tiles take up to two partial results for each block.
  template <class Work>
  __device__ void for_each_piece(Work work) {
#pragma unroll 1
    while (number_ < tiles() && start_ + kSetUpSteps < length_) {
      if (const Tile tile = take_piece(); !tile.is_idle()) {
        work(tile);
      }
    }
  }

  /// It may be idle.
  __device__ Tile take_piece() {
    const bool on_line = length_ != kNoLine;
    Tile tile(params_, on_line ? place_of(number_ / heads(), number_ % heads())
                               : Tile::place_of(params_, blockIdx.x));
    if (on_line) {
      number_ = tile.is_idle() ? entry_after(number_ / heads(), true) * heads() : number_ + 1;
      split_by_line(tile);
    } else {
      tile.split_by_grid();
      number_ = tiles();
    }
    return tile;
  }

 private:
  /// Starting and finishing a piece takes about as long as so many steps, and so does a merge.
  static constexpr int kSetUpSteps = 3;
  /// As the length of a share: the block takes the one piece that its place in the grid names.
  static constexpr int kNoLine = 0x7FFFFFFF;

  static __device__ int block() {
    return blockIdx.y * gridDim.x + blockIdx.x;
  }

  __device__ int heads() const {
    return params_.batch.key_value_heads;
  }

  /// An entry of the line is one tile of rows, for all key/value heads.
  __device__ int entries() const {
    return params_.sequences * params_.line.sequence_tiles;
  }
  __device__ int tiles() const {
    return entries() * heads();
  }

  __device__ TilePlace place_of(int entry, int head) const {
    const int sequence_tiles = params_.line.sequence_tiles;
    const int row_tile = entry % sequence_tiles * gridDim.z + blockIdx.z;
    return {.sequence = entry / sequence_tiles, .row_tile = row_tile, .head = head};
  }

  /// After an idle entry, the rest of its sequence is idle too.
  __device__ int entry_after(int entry, bool is_idle) const {
    const int sequence_tiles = params_.line.sequence_tiles;
    return is_idle ? (entry / sequence_tiles + 1) * sequence_tiles : entry + 1;
  }

  __device__ int cost_of(const Tile& tile) const {
    return tile.is_idle() ? 0 : max(kSetUpSteps + max(tile.steps(), 1), least_cost_);
  }

  /// For one head.
  __device__ int cost_of(int entry) const {
    return cost_of(Tile(params_, place_of(entry, 0)));
  }

  __device__ void split_by_line(Tile& tile) {
    const int first = start_ + kSetUpSteps;
    start_ += cost_of(tile);

    const int blocks_before = ceil_div(max(-first, 0), length_);
    const int blocks_after = max(start_ - 1, 0) / length_;
    const int first_block = block_on_lines() - blocks_before;
    tile.splits = blocks_before + 1 + blocks_after;
    // The next tile to be split begins in this one's last block or later, so parts never overlap.
    tile.meeting = {.counter = first_block, .first_part = 2 * first_block, .part = blocks_before};
    tile.end_step = tile.first_step + min(tile.steps(), length_ - first);
    tile.first_step += max(-first, 0);
  }

  /// Each lane adds up a run of entries.
  __device__ void plan() {
    const int lane_entries = ceil_div(entries(), kWarpSize);
    const int first_entry = lane_index() * lane_entries;
    const int end_entry = min(first_entry + lane_entries, entries());
    i64 own = 0;
    int own_tiles = 0;
    int longest = 0;
    for (int entry = first_entry; entry < end_entry;) {
      const int cost = cost_of(entry);
      own += i64{cost} * heads();
      own_tiles += cost > 0 ? heads() : 0;
      longest = max(longest, cost);
      entry = entry_after(entry, cost == 0);
    }
    longest = __reduce_max_sync(kWholeWarp, longest);
    const i64 total = __shfl_sync(kWholeWarp, sum_up_to_lane(own), kWarpSize - 1);

    const int blocks = min(params_.line.blocks, gridDim.x * gridDim.y);
    const int length = max(static_cast<int>(ceil_div<i64>(total, blocks)),
                           kSetUpSteps + ceil_div(params_.min_split_keys, Tile::kStepKeys));
    const int time = length + 2 * kSetUpSteps;
    if (params_.line.use == LineUse::if_faster && grid_time(longest) <= time) {
      return;
    }
    length_ = length;

    // If tiles are so alike that splitting gains nothing, a share is a whole number of the longest.
    const int rounds = ceil_div(__reduce_add_sync(kWholeWarp, own_tiles), blocks);
    if (i64{rounds} * longest <= time) {
      length_ = max(rounds * longest, 1);
      least_cost_ = longest;
      own = i64{own_tiles} * longest;
    }

    const i64 begin = i64{block()} * length_;
    const i64 run_end = sum_up_to_lane(own);
    const int lane = __popc(__ballot_sync(kWholeWarp, run_end <= begin));
    if (lane == kWarpSize) {
      number_ = tiles();
      return;
    }
    seek(lane * lane_entries, begin - __shfl_sync(kWholeWarp, run_end - own, lane));
  }

  /// Without the line, if the longest tile has this cost.
  __device__ int grid_time(int longest) const {
    const int rounds = ceil_div<int>(gridDim.x * gridDim.y, params_.line.blocks);
    return rounds * (kSetUpSteps + ceil_div<int>(max(longest - kSetUpSteps, 0), gridDim.y));
  }

  /// Finds the tile in which the share begins, `distance` after the start of `entry`.
  __device__ void seek(int entry, i64 distance) {
    int cost = cost_of(entry);
    while (distance >= i64{cost} * heads()) {
      distance -= i64{cost} * heads();
      entry = entry_after(entry, cost == 0);
      cost = cost_of(entry);
    }
    number_ = entry * heads() + static_cast<int>(distance / cost);
    start_ = -static_cast<int>(distance % cost);
  }

  const AttentionParams& params_;
  /// In steps, as are `least_cost_` and `start_`.
  int length_ = kNoLine;
  int least_cost_ = 0;
  /// The next tile of the line, and where it starts, counted from the share's beginning.
  int number_ = 0;
  int start_ = 0;
};

}  // namespace narrowgauge::device
