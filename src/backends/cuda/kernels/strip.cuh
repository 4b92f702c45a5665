#pragma once

#include "async_copy.cuh"
#include "matmul_params.h"
#include "mma.cuh"
#include "threads.cuh"
#include "weight_format.cuh"

namespace narrowgauge::device {

/// One strip of a tile on its way through a warp: from global memory to a slot in shared memory,
/// from there to registers, and into a product with up to eight rows on `mma.sync`.
template <class Format>
class Strip {
  using Operand = typename Format::Operand;
  using Scales = typename Format::Scales;

  static constexpr int kWarpBytes = kWarpSize * sizeof(Words);
  static constexpr int kPieces = Format::kStripBytes / kWarpBytes;
  static constexpr int kGroupScaleBytes = kStripChannels / 2 * sizeof(Scales);

 public:
  /// The codes, then the scales as [group][channel].
  static constexpr int kSlotBytes = Format::kStripBytes + Format::kGroups * kGroupScaleBytes;

  static __device__ void start_copy(u32 slot, const u8* tile, int strip) {
    const int lane_offset = lane_index() * sizeof(Words);
    const u8* codes = tile + strip * Format::kStripBytes + lane_offset;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      copy_async(slot + lane_offset + piece * kWarpBytes, codes + piece * kWarpBytes);
    }
    if (lane_offset < Format::kGroups * kGroupScaleBytes) {
      const int group = lane_offset / kGroupScaleBytes;
      const u8* scales = tile + Format::tile().scale_offset(strip * kStripChannels, group);
      copy_async(slot + lane_offset + Format::kStripBytes, scales + lane_offset % kGroupScaleBytes);
    }
  }

  /// Where this lane's reading starts, among `kRows` rows of activations.
  template <int kRows>
  static __device__ int activation_offset(int row_bytes) {
    return lane_index() % kRows * row_bytes + lane_index() / 8 * 16;
  }

  __device__ explicit Strip(const u8* slot) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if constexpr (Format::kDecoded) {
        pieces_[piece] = reinterpret_cast<const Words*>(slot)[piece * kWarpSize + lane_index()];
      } else {
        const int row = lane_index() % kStripChannels;
        const int swizzled = (piece * 2 + lane_index() / kStripChannels) ^ (row % 8);
        pieces_[piece] = load_matrices(shared_address(slot) + row * kLineBytes + swizzled * 16);
      }
    }
    const auto* scales = reinterpret_cast<const Scales*>(slot + Format::kStripBytes);
#pragma unroll
    for (int group = 0; group < Format::kGroups; ++group) {
      scales_[group] = scales[group * kStripChannels / 2 + lane_index() / 4];
    }
  }

  /// Group scales multiply the fp32 sums, so no weight is rounded.
  __device__ void multiply(u32 activations, Accumulator<Operand> (&sums)[4]) const {
    if constexpr (Format::kGroups == 0) {
      multiply_group(0, activations, sums);
    } else {
#pragma unroll
      for (int group = 0; group < Format::kGroups; ++group) {
        float unscaled[4] = {};
        multiply_group(group, activations, unscaled);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[i] = fmaf(unscaled[i], scales_[group].value(i / 2), sums[i]);
        }
      }
    }
  }

 private:
  __device__ void multiply_group(int group, u32 activations,
                                 Accumulator<Operand> (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < Format::kGroupSteps; i += 2) {
      const int step = group * Format::kGroupSteps + i;
      const Words x = load_matrices(activations + step * 32);
      mma<Operand>(sums, fragment(step), x[0], x[1]);
      mma<Operand>(sums, fragment(step + 1), x[2], x[3]);
    }
  }

  __device__ Words fragment(int step) const {
    if constexpr (Format::kDecoded) {
      return Format::decode(pieces_[step / Format::kHalfSteps], step % Format::kHalfSteps);
    } else {
      return pieces_[step];
    }
  }

  Words pieces_[kPieces];
  Scales scales_[Format::kGroups > 0 ? Format::kGroups : 1];
};

/// A warp's private queue of strips, `kDepth` ahead of their use. The block takes every
/// `gridDim.y`-th strip. On each, all its warps take the same number of turns, and in turn t warp w
/// has block `t * kWarps + w` along K, or idles if there is none.
template <class Format, int kWarps, int kDepth>
class StripQueue {
 public:
  static constexpr int kSlotBytes = Strip<Format>::kSlotBytes;

  __device__ StripQueue(const WeightParams& weight, int strips, u8* slots)
      : weight_(weight),
        strips_(strips),
        warp_(warp_index()),
        slots_(slots + warp_ * kDepth * kSlotBytes),
        next_strip_(blockIdx.y) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      refill_head();
    }
  }

  __device__ Strip<Format> pop() {
    wait_for_copy_groups<kDepth - 1>();
    __syncwarp();
    const Strip<Format> strip(slots_ + head_);
    __syncwarp();
    refill_head();
    return strip;
  }

 private:
  __device__ void refill_head() {
    const u32 block = next_turn_start_ + warp_;
    if (next_strip_ < strips_ && block < weight_.blocks) {
      const u32 tile = next_strip_ / kPanelStrips * weight_.blocks + block;
      Strip<Format>::start_copy(shared_address(slots_ + head_),
                                weight_.tiles + u64{tile} * Format::kTileBytes,
                                next_strip_ % kPanelStrips);
    }
    close_copy_group();

    head_ = head_ == (kDepth - 1) * kSlotBytes ? 0 : head_ + kSlotBytes;
    next_turn_start_ += kWarps;
    if (next_turn_start_ >= weight_.blocks) {
      next_turn_start_ = 0;
      next_strip_ += gridDim.y;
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
