#pragma once

#include "async_copy.cuh"
#include "matmul_params.h"
#include "strip.cuh"

namespace narrowgauge::device {

/// A warp's private queue of strips, `kDepth` ahead of their use. The block takes every
/// `gridDim.x`-th strip. On each, all its warps take the same number of turns, and in turn t warp w
/// has block `t * kWarps + w` along K, or idles if there is none.
template <class Format, int kWarps, int kDepth>
class StripQueue {
  static constexpr int kSlotBytes = Format::kCodeBytes + Format::kSideBytes;
  static_assert(Format::kSideBytes <= kWarpSize * sizeof(Words));

 public:
  __device__ StripQueue(const WeightParams& weight, int strips, u8* slots)
      : weight_(weight),
        strips_(strips),
        warp_(warp_index()),
        slots_(slots + warp_ * kDepth * kSlotBytes),
        next_strip_(blockIdx.x) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      refill_head();
    }
  }

  __device__ Strip<Format> pop() {
    wait_for_copy_groups<kDepth - 1>();
    __syncwarp();
    Strip<Format> strip;
    strip.load_codes(slots_ + head_);
    strip.load_side(slots_ + head_ + Format::kCodeBytes);
    __syncwarp();
    refill_head();
    return strip;
  }

 private:
  static __device__ void start_copy(u32 slot, const u8* tile, int strip) {
    const int lane_offset = lane_index() * sizeof(Words);
    const u8* codes = tile + strip * Format::kCodeBytes + lane_offset;
#pragma unroll
    for (int offset = 0; offset < Format::kCodeBytes; offset += kWarpSize * sizeof(Words)) {
      copy_async(slot + lane_offset + offset, codes + offset);
    }
    if (lane_offset < Format::kSideBytes) {
      const u8* side = tile + Format::tile().side_offset(strip) + lane_offset;
      copy_async(slot + lane_offset + Format::kCodeBytes, side);
    }
  }

  __device__ void refill_head() {
    const u32 block = next_turn_start_ + warp_;
    if (next_strip_ < strips_ && block < weight_.blocks) {
      const u32 tile = next_strip_ / kPanelStrips * weight_.blocks + block;
      start_copy(shared_address(slots_ + head_), weight_.tiles + u64{tile} * Format::kTileBytes,
                 next_strip_ % kPanelStrips);
    }
    close_copy_group();

    head_ = head_ == (kDepth - 1) * kSlotBytes ? 0 : head_ + kSlotBytes;
    next_turn_start_ += kWarps;
    if (next_turn_start_ >= weight_.blocks) {
      next_turn_start_ = 0;
      next_strip_ += gridDim.x;
    }
  }

  const WeightParams& weight_;
  u32 strips_;
  int warp_;
  u8* slots_;
  int head_ = 0;
  u32 next_strip_;
  int next_turn_start_ = 0;
};

}  // namespace narrowgauge::device
