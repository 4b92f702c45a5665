#pragma once

#include "matmul_params.h"
#include "memory.cuh"
#include "threads.cuh"

// Dealing out tiles so that every worker has about as much to do, and adding up those that were
// cut.
namespace narrowgauge::device {

/// A run of blocks along K, within one output tile.
struct Segment {
  int tile;
  int first_block;
  int blocks;
};

/// The segments of one worker under a `TileSchedule`. Its share of the split tiles comes first, so
/// that adding them up overlaps the loads for the whole ones.
class Segments {
 public:
  __device__ Segments(const TileSchedule& schedule, int tile_blocks, int worker, int workers)
      : schedule_(schedule),
        tile_blocks_(tile_blocks),
        workers_(workers),
        position_(worker * schedule.share),
        share_end_(min(position_ + schedule.share, schedule.split_tiles * tile_blocks)),
        whole_tile_(schedule.split_tiles + worker) {}

  __device__ bool next(Segment& segment) {
    if (position_ < share_end_) {
      const int first_block = position_ % tile_blocks_;
      const int blocks = min(tile_blocks_ - first_block, share_end_ - position_);
      segment = {position_ / tile_blocks_, first_block, blocks};
      position_ += blocks;
      return true;
    }
    segment = {whole_tile_, 0, tile_blocks_};
    whole_tile_ += workers_;
    return segment.tile < schedule_.channel_tiles * schedule_.token_tiles;
  }

 private:
  const TileSchedule& schedule_;
  int tile_blocks_;
  int workers_;
  int position_;
  int share_end_;
  int whole_tile_;
};

struct TilePlace {
  int channel_tile;
  int token_tile;
};

__device__ inline TilePlace place_of(int tile, const TileSchedule& schedule) {
  const int band_tiles = schedule.band * schedule.channel_tiles;
  const int band_start = tile / band_tiles * schedule.band;
  const int height = min(schedule.band, schedule.token_tiles - band_start);
  const int in_band = tile % band_tiles;
  return {in_band / height, band_start + in_band % height};
}

/// Counts one arrival of `expected`. The last resets the counter, and sees all that the warps
/// before it wrote.
__device__ inline bool warp_arrives_last(u32* counter, u32 expected) {
  __syncwarp();
  u32 earlier = 0;
  if (lane_index() == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
  }
  __syncwarp();
  return __shfl_sync(kWholeWarp, earlier, 0) == expected - 1;
}

/// Where one warp meets its counterparts in the other workers that share a tile.
struct Meeting {
  /// The first worker's sums; those of the others follow `stride` words apart.
  Words* parts;
  int stride;
  int own_part;
  int part_count;
  u32* arrivals;
};

/// Each warp leaves its sums in memory. The last to arrive adds all of them up, always in the same
/// order, and returns true. Nobody waits, so it cannot deadlock.
template <class T, int kPanels, int kCount>
__device__ inline bool add_up(T (&sums)[kPanels][kCount], const Meeting& meeting) {
  using Quad = Vector<T, 4>;
  constexpr int kQuads = kPanels * kCount / 4;
  const auto sum = [&](int quad, int i) -> T& {
    return sums[quad * 4 / kCount][quad * 4 % kCount + i];
  };
  const auto place = [&](int part, int quad) {
    return meeting.parts + part * meeting.stride + quad * kWarpSize + lane_index();
  };

#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const Quad own = {sum(quad, 0), sum(quad, 1), sum(quad, 2), sum(quad, 3)};
    *place(meeting.own_part, quad) = bit_cast<Words>(own);
  }
  if (!warp_arrives_last(meeting.arrivals, meeting.part_count)) {
    return false;
  }

#pragma unroll
  for (int i = 0; i < kQuads * 4; ++i) {
    sum(i / 4, i % 4) = 0;
  }
  // Few sums leave room to have several parts in flight at once.
  constexpr int kPartsAtOnce = kQuads <= 2 ? 6 : kQuads <= 4 ? 3 : 1;
  for (int first = 0; first < meeting.part_count; first += kPartsAtOnce) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
#pragma unroll
      for (int ahead = 0; ahead < kPartsAtOnce; ++ahead) {
        const int part = first + ahead;
        const Quad terms = part < meeting.part_count ? bit_cast<Quad>(*place(part, quad)) : Quad{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sum(quad, i) += terms[i];
        }
      }
    }
  }
  return true;
}

}  // namespace narrowgauge::device
