#pragma once

#include "attention_tile.cuh"

// Balancing a batch whose sequences differ in length, which only the device knows.
//
// The steps of all tiles lie in one line, sequence by sequence, and each block takes an equal share
// of it. A share is pieces of tiles, of which only the first and the last can be split. The cuts
// follow from the lengths alone, so every run merges the same parts in the same order.
namespace narrowgauge::device {

/// The pieces that this block has to do. Each warp works them out for itself, without a barrier.
template <class Tile>
class Share {
 public:
  __device__ explicit Share(const AttentionParams& params) : params_(params) {
    if (params.line.use != LineUse::never) {
      plan();
    }
  }

  __device__ bool has_piece() const { return number_ < tiles() && start_ + kSetUpSteps < length_; }

  /// It may be idle.
  __device__ Tile take_piece() {
    const bool on_line = length_ != kNoLine;
    Tile tile(params_, on_line ? place_of(number_ / heads(), number_ % heads())
                               : Tile::place_of(params_, blockIdx.x));
    if (on_line) {
      split_by_line(tile);
      ++number_;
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

  static __device__ int block() { return blockIdx.y * gridDim.x + blockIdx.x; }

  __device__ int heads() const { return params_.batch.key_value_heads; }

  /// An entry of the line is one tile of rows, for all key/value heads.
  __device__ int entries() const { return params_.sequences * params_.line.sequence_tiles; }
  __device__ int tiles() const { return entries() * heads(); }

  __device__ TilePlace place_of(int entry, int head) const {
    const int sequence_tiles = params_.line.sequence_tiles;
    return {.sequence = entry / sequence_tiles, .row_tile = entry % sequence_tiles, .head = head};
  }

  static __device__ int cost_of(const Tile& tile) {
    return tile.is_idle() ? 0 : kSetUpSteps + max(tile.steps(), 1);
  }

  /// For one head.
  __device__ int cost_of(int entry) const { return cost_of(Tile(params_, place_of(entry, 0))); }

  __device__ void split_by_line(Tile& tile) {
    const int first = start_ + kSetUpSteps;
    start_ += cost_of(tile);

    const int blocks_before = ceil_div(max(-first, 0), length_);
    const int blocks_after = max(start_ - 1, 0) / length_;
    const int first_block = block() - blocks_before;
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
    i64 own = 0;
    int longest = 0;
#pragma unroll 2
    for (int entry = first_entry; entry < min(first_entry + lane_entries, entries()); ++entry) {
      const int cost = cost_of(entry);
      own += i64{cost} * heads();
      longest = max(longest, cost);
    }
    const i64 run_end = sum_up_to_lane(own);
    const i64 total = __shfl_sync(kWholeWarp, run_end, kWarpSize - 1);

    const int grid_blocks = gridDim.x * gridDim.y;
    const i64 blocks = min(params_.line.blocks, grid_blocks);
    const int length = max(static_cast<int>(ceil_div(total, blocks)),
                           kSetUpSteps + ceil_div(params_.min_split_keys, Tile::kStepKeys));
    if (params_.line.use == LineUse::if_faster &&
        grid_time(__reduce_max_sync(kWholeWarp, longest)) <= length + 2 * kSetUpSteps) {
      return;
    }

    length_ = length;
    const i64 begin = i64{block()} * length;
    if (begin >= total) {
      number_ = tiles();
      return;
    }
    const int lane = __popc(__ballot_sync(kWholeWarp, run_end <= begin));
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
      cost = cost_of(++entry);
    }
    number_ = entry * heads() + static_cast<int>(distance / cost);
    start_ = -static_cast<int>(distance % cost);
  }

  static __device__ i64 sum_up_to_lane(i64 value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const i64 below = __shfl_up_sync(kWholeWarp, value, distance);
      value += lane_index() >= distance ? below : 0;
    }
    return value;
  }

  const AttentionParams& params_;
  /// In steps, as is `start_`.
  int length_ = kNoLine;
  /// The next tile of the line, and where it starts, counted from the share's beginning.
  int number_ = 0;
  int start_ = 0;
};

/// By whole warps. The parts of split tiles take up to twice `params.line.blocks` partial results.
template <class Tile, class Work>
__device__ inline void for_each_piece(const AttentionParams& params, Work work) {
  Share<Tile> share(params);
#pragma unroll 1
  while (share.has_piece()) {
    if (const Tile tile = share.take_piece(); !tile.is_idle()) {
      work(tile);
    }
  }
}

}  // namespace narrowgauge::device
