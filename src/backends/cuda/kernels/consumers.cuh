#pragma once

#include "cluster.cuh"
#include "mma.cuh"
#include "weight_tile.h"

// The warps of the tiled matmul that multiply, and which sums each thread holds. Either way round,
// a thread has `kOwnPairs` pairs of neighbouring channels, each with `kOwnTokens` tokens,
// once `arrange` has been called on the finished sums.
namespace narrowgauge::device {

/// The rows of one `wgmma`, 16 to a warp.
constexpr int kProductRows = 64;

/// Of one warp group.
template <class Config>
constexpr int kGroupTokens = Config::kTokens / (Config::kStacked ? Config::kGroups : 1);

/// The usual way round: each panel is the rows of a product, whose columns are all the tokens.
template <class Config>
struct ChannelRows {
  static constexpr int kProducts = Config::kPanels;
  static constexpr int kOwnPairs = Config::kPanels;
  static constexpr int kPairSpacing = kPanelChannels;
  static constexpr int kOwnTokens = Config::kTokens / 4;

  using Total = Accumulator<typename Config::Operand>;
  using ProductSums = Total[Config::kTokens / 2];
  using Sums = ProductSums[kProducts];

  static __device__ void arrange(Sums& /*sums*/) {}

  static __device__ int first_channel(int warp) {
    return warp * kStripChannels + lane_index() / 4 * 2;
  }
  static __device__ int token(int /*warp*/, int own) { return own_token(own); }

  static __device__ Vector<Total, 2> at(const Sums& sums, int pair, int own) {
    return own_sums(sums[pair], own);
  }
};

/// For FP8 with block scales on both sides. Each 64 tokens are the rows of a product, whose columns
/// are all the group's panels. A strip's first eight columns are its even channels.
template <class Config>
struct TokenRows {
  static constexpr int kProducts = kGroupTokens<Config> / kProductRows;
  static constexpr int kOwnPairs = Config::kPanels * kPanelStrips;
  static constexpr int kPairSpacing = kStripChannels;
  static constexpr int kOwnTokens = kProducts * 4;

  using ProductSums = f32[kOwnPairs * 8];
  using Sums = ProductSums[kProducts];

  /// A product leaves each thread two pairs of a strip for one token. Threads of neighbouring
  /// tokens trade them for one pair of both, so that a warp's stores fill whole sectors.
  static __device__ void arrange(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kProducts * kOwnPairs * 4; ++i) {
      f32* two = &sums[i % kProducts][i / kProducts * 2];
      const f32 received = __shfl_xor_sync(kWholeWarp, has_odd_row() ? two[0] : two[1], 4);
      two[0] = has_odd_row() ? received : two[0];
      two[1] = has_odd_row() ? two[1] : received;
    }
  }

  static __device__ int first_channel(int /*warp*/) {
    return lane_index() % 4 * 4 + has_odd_row() * 2;
  }
  static __device__ int token(int warp, int own) {
    return own / 4 * kProductRows + warp * 16 + own / 2 % 2 * 8 + lane_index() / 8 * 2 + own % 2;
  }

  static __device__ Vector<f32, 2> at(const Sums& sums, int pair, int own) {
    const int even = pair * 8 + own % 4;
    return {sums[own / 4][even], sums[own / 4][even + 4]};
  }

 private:
  static __device__ bool has_odd_row() {
    return lane_index() / 4 % 2;
  }
};

template <class T, int kProducts, int kCount>
__device__ inline void clear(T (&sums)[kProducts][kCount]) {
#pragma unroll
  for (int i = 0; i < kProducts * kCount; ++i) {
    sums[i % kProducts][i / kProducts] = 0;
  }
}

template <class T, int kProducts, int kCount>
__device__ inline void multiply_by(T (&sums)[kProducts][kCount], float factor) {
#pragma unroll
  for (int i = 0; i < kProducts * kCount; ++i) {
    sums[i % kProducts][i / kProducts] *= factor;
  }
}

/// Of a thread block among the `kSharers` whose tiles lie side by side.
template <class Config>
__device__ inline int sharer_rank() {
  return blockIdx.x % Config::kSharers;
}

/// One warp's place among the consumers. A slice is `kGroups` warp groups side by side, each with
/// `kPanels` panels of the tile. With `kStacked` they have the same panels, and divide the tokens.
/// The `kSlices` slices take the stages in turn.
template <class Config>
struct Consumers {
  static_assert(Config::kTokenRows || !Config::kStacked);

  static constexpr int kSliceWarps = Config::kGroups * kGroupWarps;
  static constexpr int kWarps = Config::kSlices * kSliceWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTilePanels = (Config::kStacked ? 1 : Config::kGroups) * Config::kPanels;
  static constexpr int kTileChannels = kTilePanels * kPanelChannels;

  /// The thread blocks that may share a tile's K.
  using Peers = Select<Config::kPortable != 0, LoneBlock<kThreads>, Cluster>;

  using Layout = Select<Config::kTokenRows != 0, TokenRows<Config>, ChannelRows<Config>>;
  using ProductSums = typename Layout::ProductSums;
  using Sums = typename Layout::Sums;

  __device__ explicit Consumers(u32 block_warp)
      : slice(Config::kSlices == 1 ? 0 : block_warp / kSliceWarps),
        group(block_warp % kSliceWarps / kGroupWarps),
        first_panel(Config::kStacked ? 0 : group * Config::kPanels),
        first_token(Config::kStacked ? group * kGroupTokens<Config> : 0),
        warp(block_warp % kGroupWarps) {}

  /// The even channel of one of this thread's pairs, and one of its tokens, from the tile's corner.
  __device__ int channel(int pair) const {
    return first_panel * kPanelChannels + Layout::first_channel(warp) + pair * Layout::kPairSpacing;
  }
  __device__ int token(int own) const { return first_token + Layout::token(warp, own); }

  int slice;
  /// Within its slice.
  int group;
  int first_panel;
  int first_token;
  /// Within its group.
  int warp;
};

}  // namespace narrowgauge::device
