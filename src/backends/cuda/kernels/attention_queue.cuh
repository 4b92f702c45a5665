#pragma once

#include "attention_streams.cuh"

namespace narrowgauge::device {

/// Hands tiles to persistent blocks. A block starts on the tile of its own number, and each further
/// one goes to whichever block asks first, because no fixed order balances several causal prompts.
/// One warp of a block, the dealer, asks ahead and tells the others.
///
/// At `kOffset`, shared memory has room for two barriers and a `TilePlace`.
template <class Tile, int kOffset>
class TileQueue {
 public:
  __device__ explicit TileQueue(const AttentionParams& params) : params_(params) {}

  /// By the whole block, before any other use.
  __device__ void initialize(int warps) const { ring_.initialize(1, warps); }

  /// By every warp. None of the tiles is idle.
  template <class Work>
  __device__ void for_each(bool is_dealer, Work work) {
    if (is_dealer) {
      deal(blockIdx.x);
    }
#pragma unroll 1
    for (TilePlace place = receive(); place.sequence != kNoSequence; place = receive()) {
      work(tile_at(place));
      if (is_dealer) {
        deal(draw());
      }
    }
  }

 private:
  static constexpr int kNoSequence = -1;

  static __device__ TilePlace& message() {
    return *reinterpret_cast<TilePlace*>(dynamic_shared_memory() + kOffset + 2 * Barrier::kBytes);
  }

  __device__ u32 tiles() const {
    return params_.row_tiles * params_.batch.key_value_heads;
  }

  __device__ Tile tile_at(TilePlace place) const {
    Tile tile(params_, place);
    tile.split_by_grid();
    return tile;
  }

  /// A number is drawn after every tile, so the counter ends at zero. Split tiles, which meet at
  /// the counters, all have blocks of their own.
  __device__ u32 draw() const {
    const bool draws = lane_index() == 0 && gridDim.x < tiles();
    const u32 ticket = draws ? atomicInc(params_.counters, tiles() - 1) : 0;
    return gridDim.x + __shfl_sync(kWholeWarp, ticket, 0);
  }

  __device__ void deal(u32 number) const {
#pragma unroll 1
    for (; number < tiles(); number = draw()) {
      if (const TilePlace place = Tile::place_of(params_, number); !tile_at(place).is_idle()) {
        send(place);
        return;
      }
    }
    send({.sequence = kNoSequence});
  }

  __device__ void send(TilePlace place) const {
    const Barrier filled = ring_.wait_until_free();
    if (lane_index() == 0) {
      message() = place;
      filled.arrive();
    }
  }

  __device__ TilePlace receive() {
    __syncwarp();
    ring_.wait_until_filled();
    // The shuffles also show the compiler that the whole warp has one tile.
    const TilePlace place = {.sequence = __shfl_sync(kWholeWarp, message().sequence, 0),
                             .row_tile = __shfl_sync(kWholeWarp, message().row_tile, 0),
                             .head = __shfl_sync(kWholeWarp, message().head, 0)};
    ring_.release();
    ring_.advance();
    return place;
  }

  const AttentionParams& params_;
  Ring<1, 1> ring_{shared_memory_start() + kOffset, 0};
};

}  // namespace narrowgauge::device
