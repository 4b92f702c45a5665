#pragma once

#include "async_copy.cuh"
#include "strip.cuh"
#include "strip_shares.cuh"

namespace narrowgauge::device {

/// A warp's place in its block. Teams of `kTeamWarps` take the strips of a run in rotation. On a
/// strip, all of a team take the same number of turns, and in turn t member m has block
/// `t * kTeamWarps + m` along K. A warp idles through the turns in which it has no block or strip.
template <class Config>
struct StripTeams {
  static constexpr int kTeamWarps = Config::kTeamWarps;
  static constexpr int kTeams = Config::kWarps / kTeamWarps;

  int warp = warp_index();

  __device__ int team() const { return kTeams == 1 ? 0 : warp / kTeamWarps; }
  __device__ int member() const { return kTeams == 1 ? warp : warp % kTeamWarps; }
};

/// A warp's private queue of the strips in its block's `Share`, `kDepth` turns ahead of their use.
template <class Config, class Share>
class StripQueue {
  using Format = WeightFormat<Config>;
  using Teams = StripTeams<Config>;

  static constexpr int kDepth = Config::kDepth;
  static constexpr int kSlotBytes = Format::kCodeBytes + Format::kSideBytes;
  static_assert(Format::kSideBytes <= kWarpSize * sizeof(Words));

 public:
  __device__ StripQueue(const MatmulParams& params, const Share& share, u8* slots)
      : params_(params), share_(share), slots_(slots + teams_.warp * kDepth * kSlotBytes) {}

  /// From the start of the share. No earlier copies may be under way.
  __device__ void fill() {
    head_ = 0;
    run_index_ = 0;
    next_turn_start_ = 0;
    enter(share_.run(0));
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

  __device__ void enter(const StripRun& run) {
    weight_ = weight_of<Config>(params_, run.expert);
    next_strip_ = run.first_strip;
    end_strip_ = run.end_strip;
  }

  __device__ void refill_head() {
    const u32 strip = next_strip_ + teams_.team() * Share::stride();
    const u32 block = next_turn_start_ + teams_.member();
    if (strip < end_strip_ && block < weight_.blocks) {
      const u32 tile = strip / kPanelStrips * weight_.blocks + block;
      start_copy(shared_address(slots_ + head_), weight_.tiles + u64{tile} * Format::kTileBytes,
                 strip % kPanelStrips);
    }
    close_copy_group();

    head_ = head_ == (kDepth - 1) * kSlotBytes ? 0 : head_ + kSlotBytes;
    next_turn_start_ += Teams::kTeamWarps;
    if (next_turn_start_ >= weight_.blocks) {
      next_turn_start_ = 0;
      next_strip_ += Teams::kTeams * Share::stride();
      if (Config::kExperts && next_strip_ >= end_strip_) {
        enter(share_.run(++run_index_));
      }
    }
  }

  const MatmulParams& params_;
  const Share& share_;
  const Teams teams_;
  u8* slots_;
  int head_;
  int run_index_;
  WeightParams weight_;
  /// The first team's.
  u32 next_strip_;
  u32 end_strip_;
  int next_turn_start_;
};

}  // namespace narrowgauge::device
