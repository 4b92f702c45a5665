#pragma once

#include "cluster.cuh"
#include "mma.cuh"
#include "weight_format.cuh"

// How the tiled matmul divides its work and its shared memory.
namespace narrowgauge::device {

struct TileCorner {
  int channel;
  int token;
};

/// A thread block's work on one tile: `blocks` along K, from `first_block`.
struct Job {
  TileCorner corner;
  int first_block;
  int blocks;
};

/// The warps that multiply, and one warp's place among them. A slice is `kGroups` warp groups side
/// by side, each with `kPanels` panels of the tile. The `kSlices` slices take the stages in turn.
template <class Config>
struct Consumers {
  static constexpr int kSliceWarps = Config::kGroups * kGroupWarps;
  static constexpr int kWarps = Config::kSlices * kSliceWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTilePanels = Config::kGroups * Config::kPanels;
  static constexpr int kTileChannels = kTilePanels * kPanelChannels;

  /// The thread blocks that may share a tile's K.
  using Peers = Select<Config::kPortable != 0, LoneBlock<kThreads>, Cluster>;

  using PanelSums = Accumulator<typename Config::Operand>[Config::kTokens / 2];
  using Sums = PanelSums[Config::kPanels];

  static __device__ void clear(Sums& sums) {
#pragma unroll
    for (int i = 0; i < Config::kPanels * Config::kTokens / 2; ++i) {
      sums[i % Config::kPanels][i / Config::kPanels] = 0;
    }
  }

  __device__ explicit Consumers(u32 warp)
      : slice(Config::kSlices == 1 ? 0 : warp / kSliceWarps),
        first_panel(warp % kSliceWarps / kGroupWarps * Config::kPanels),
        strip(warp % kGroupWarps) {}

  /// The first of this thread's two channels in one of its panels, from the tile's corner.
  __device__ int channel(int panel) const {
    return (first_panel + panel) * kPanelChannels + strip * kStripChannels + lane_index() / 4 * 2;
  }

  int slice;
  int first_panel;
  int strip;
};

/// The ring. Each stage holds one block along K: the tile's activations as boxes of swizzled lines,
/// its weights, and perhaps a scale for each token.
template <class Config>
struct Stages {
  using Format = WeightFormat<Config>;
  template <int kStride>
  using Position = Ring<Config::kStages, kStride>;

  static constexpr int kBoxes = Format::kSteps * 32 / kLineBytes;
  static constexpr int kBoxBytes = Config::kTokens * kLineBytes;
  static constexpr int kActivationBytes = kBoxes * kBoxBytes;
  static constexpr int kPanelBytes = Format::tile().shared_bytes();
  static constexpr int kWeightBytes = Consumers<Config>::kTilePanels * kPanelBytes;
  static constexpr int kScaleBytes = Format::kTokenGroups ? Config::kTokens * sizeof(float) : 0;
  static constexpr int kBytes = Config::kStages * (kActivationBytes + kWeightBytes + kScaleBytes);

  static __device__ u8* activations(int stage) {
    return dynamic_shared_memory() + stage * kActivationBytes;
  }

  /// Of a row's `piece`-th 16 bytes.
  static __device__ int activation_offset(u32 row, u32 piece) {
    return piece / 8 * kBoxBytes + row * kLineBytes + ((piece ^ row) % 8) * 16;
  }

  static __device__ u8* weights(int stage, int panel) {
    return activations(Config::kStages) + stage * kWeightBytes + panel * kPanelBytes;
  }

  static __device__ float* token_scales(int stage) {
    return reinterpret_cast<float*>(weights(Config::kStages, 0) + stage * kScaleBytes);
  }

  static __device__ float token_scale(int stage, int row) {
    return Format::kTokenGroups ? token_scales(stage)[row] : 1.0F;
  }

  template <int kStride = 1>
  static __device__ Position<kStride> start(int first_stage = 0) {
    return {shared_address(dynamic_shared_memory() + kBytes), first_stage};
  }
};

}  // namespace narrowgauge::device
