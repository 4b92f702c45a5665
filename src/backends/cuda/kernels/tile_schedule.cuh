#pragma once

#include "stages.cuh"

// How the tiled matmul numbers its tiles. The whole block calls `prepare`. Each thread then starts
// at tile 0: `advance` moves on so many and says whether one is there, and `job` describes it.
namespace narrowgauge::device {

/// Tiles are numbered through a band of token tiles at a time, so that those running together share
/// both operands in L2.
template <class Config>
__device__ inline TileCorner corner_of(u32 tile, const TileGrid& grid) {
  const u32 band_tiles = grid.band * grid.channel_tiles;
  const u32 band_start = tile / band_tiles * grid.band;
  const u32 height = min(grid.band, grid.token_tiles - band_start);
  const u32 in_band = tile % band_tiles;
  const int column = static_cast<int>(in_band / height) * Config::kSharers + sharer_rank<Config>();
  return {.channel = column * Consumers<Config>::kTileChannels,
          .token = static_cast<int>(band_start + in_band % height) * Config::kTokens};
}

template <class Config>
class DenseSchedule {
 public:
  static __device__ void prepare(const TiledMatmulParams& /*params*/) {}

  __device__ explicit DenseSchedule(const TiledMatmulParams& params) : params_(params) {}

  __device__ bool advance(u32 tiles) {
    tile_ += tiles;
    return tile_ < params_.grid.channel_tiles * params_.grid.token_tiles;
  }

  __device__ Job job() const {
    return {.corner = corner_of<Config>(tile_, params_.grid),
            .blocks = params_.matmul.weight.blocks};
  }

 private:
  const TiledMatmulParams& params_;
  u32 tile_ = 0;
};

/// One expert's tiles follow another's, each numbered like those of a dense product. Only the
/// device knows how many there are, so every block counts them into a table behind its ring.
template <class Config>
class ExpertSchedule {
  static_assert(kExpertRun == kWarpSize);

 public:
  static __device__ void prepare(const TiledMatmulParams& params) {
    const ExpertParams& experts = params.matmul.experts;
    const int entries = ceil_div(experts.count, kExpertRun) * kExpertRun;
    wait_for_previous_kernel();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < entries; expert += blockDim.x) {
      const int start = load_if(expert < experts.count, experts.starts + expert);
      const int end = load_if(expert < experts.count, experts.ends + expert);
      const u32 tiles = token_tiles(start, end) * params.grid.channel_tiles;
      table()[expert] = {.start = start, .end = end, .tiles_so_far = sum_up_to_lane(tiles)};
    }
    __syncthreads();
  }

  __device__ explicit ExpertSchedule(const TiledMatmulParams& params) : params_(params) {}

  __device__ bool advance(u32 tiles) {
    in_run_ += tiles;
#pragma unroll 1
    for (; run_start_ < params_.matmul.experts.count; run_start_ += kExpertRun) {
      const u32 run_tiles = table()[run_start_ + kExpertRun - 1].tiles_so_far;
      if (in_run_ < run_tiles) {
        return true;
      }
      in_run_ -= run_tiles;
    }
    return false;
  }

  __device__ Job job() const {
    const int expert = owner();
    const ExpertTiles own = table()[expert];
    const TileGrid grid = {.channel_tiles = params_.grid.channel_tiles,
                           .token_tiles = token_tiles(own.start, own.end),
                           .band = params_.grid.band};
    const u32 first_tile = own.tiles_so_far - grid.token_tiles * grid.channel_tiles;
    const TileCorner corner = corner_of<Config>(in_run_ - first_tile, grid);
    return {.corner = {.channel = corner.channel, .token = own.start + corner.token},
            .expert = {.index = expert, .end = own.end},
            .blocks = params_.matmul.weight.blocks};
  }

 private:
  static __device__ ExpertTiles* table() {
    return reinterpret_cast<ExpertTiles*>(dynamic_shared_memory() + Stages<Config>::kRingBytes);
  }

  static __device__ u32 token_tiles(int start, int end) {
    return ceil_div<u32>(end - start, Config::kTokens);
  }

  /// The first of the run's experts whose tiles reach past this one.
  __device__ int owner() const {
    int expert = run_start_;
#pragma unroll
    for (int step = kExpertRun / 2; step > 0; step /= 2) {
      expert += table()[expert + step - 1].tiles_so_far <= in_run_ ? step : 0;
    }
    return expert;
  }

  const TiledMatmulParams& params_;
  /// The first expert of the run that has been reached.
  int run_start_ = 0;
  /// The tile, counted from that expert's first.
  u32 in_run_ = 0;
};

}  // namespace narrowgauge::device
