#pragma once

#include "pipeline.cuh"
#include "strip.cuh"
#include "wgmma.cuh"

namespace narrowgauge::device {

struct TileCorner {
  int channel;
  int token;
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

/// The shared memory of the `wgmma` matmul: a ring whose every stage holds one block along K, of
/// the tile's activations and of its weights.
template <class Config>
struct Stages {
  using Format = WeightFormat<Config>;

  static constexpr int kLineSteps = kLineBytes / 32;
  static constexpr int kBoxes = Format::kSteps / kLineSteps;
  static constexpr int kBoxBytes = Config::kTokens * kLineBytes;
  static constexpr int kActivationBytes = kBoxes * kBoxBytes;
  static constexpr int kWeightBytes = Consumers<Config>::kTilePanels * Format::kTileBytes;
  static constexpr int kBytes = Config::kStages * (kActivationBytes + kWeightBytes);

  static __device__ u8* activations(int stage) {
    return dynamic_shared_memory() + stage * kActivationBytes;
  }

  static __device__ u8* weights(int stage, int panel) {
    return activations(Config::kStages) + stage * kWeightBytes + panel * Format::kTileBytes;
  }

  template <int kStride = 1>
  static __device__ Ring<Config::kStages, kStride> start(int first_stage = 0) {
    return {shared_address(dynamic_shared_memory() + kBytes), first_stage};
  }

  static __device__ SharedOperand activation_operand(int stage, int step) {
    const u32 offset = step / kLineSteps * kBoxBytes + step % kLineSteps * 32;
    return SharedOperand::at(shared_address(activations(stage))).advanced(offset);
  }
};

/// The main loop of one warp group.
template <class Config>
class WgmmaLoop {
  using Format = WeightFormat<Config>;
  using Operand = typename Config::Operand;
  using Shared = Stages<Config>;
  using Product = Wgmma<Config::kTokens>;

  static constexpr int kPanels = Config::kPanels;

 public:
  using PanelSums = Accumulator<Operand>[Config::kTokens / 2];
  using Sums = PanelSums[kPanels];

  __device__ explicit WgmmaLoop(Consumers<Config> team)
      : team_(team), ring_(Shared::template start<Config::kSlices>(team.slice)) {}

  /// Sets `sums` to the product over this slice's next `blocks` stages, at least one.
  __device__ void run(Sums& sums, int blocks) {
    if constexpr (kSame<Operand, e4m3>) {
      run_promoting(sums, blocks);
    } else {
      run_overlapped(sums, blocks);
    }
  }

 private:
  /// One batch of products is always left running, so a stage is released during the next.
  __device__ void run_overlapped(Sums& sums, int blocks) {
    __builtin_assume(blocks > 0);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ring_.wait_until_filled();
      if constexpr (Format::kDecoded) {
        issue_decoded(sums, block > 0);
      } else {
        issue_native(sums, block > 0);
      }
      ring_.advance();
    }
    wgmma_wait<0>();
    ring_.release_previous();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      pin(sums[panel]);
    }
  }

  __device__ void issue_native(Sums& sums, bool continues) const {
    wgmma_begin();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      issue_panel(sums[panel], panel, continues);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (continues) {
      ring_.release_previous();
    }
  }

  /// Half a strip is decoded while the tensor cores work on the half before it.
  __device__ void issue_decoded(Sums& sums, bool continues) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto strip = Strip<Format>::in_tile(weights(panel), team_.strip);
      issue_half(sums[panel], strip, 0, continues);
      if (panel == 0 && continues) {
        ring_.release_previous();
      }
      issue_half(sums[panel], strip, Format::kHalfSteps, true);
    }
  }

  __device__ void issue_half(PanelSums& sums, const Strip<Format>& strip, int first_step,
                             bool continues) const {
    Words fragments[Format::kHalfSteps];
#pragma unroll
    for (int i = 0; i < Format::kHalfSteps; ++i) {
      fragments[i] = strip.scaled_fragment(first_step + i);
      pin(fragments[i].items);
    }
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < Format::kHalfSteps; ++i) {
      Product::template multiply<Operand>(sums, fragments[i], activations(first_step + i),
                                          continues || i > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
  }

  /// FP8 products keep only about 13 bits of a sum, so each block's is moved into true fp32. While
  /// one group adds, another has the tensor cores.
  __device__ void run_promoting(Sums& sums, int blocks) {
#pragma unroll
    for (int i = 0; i < kPanels * Config::kTokens / 2; ++i) {
      sums[i % kPanels][i / kPanels] = 0;
    }
    PanelSums block_sums;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ring_.wait_until_filled();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        pin(block_sums);
        wgmma_begin();
        issue_panel(block_sums, panel, false);
        wgmma_commit();
        wgmma_wait<0>();
        pin(block_sums);
        if (panel == kPanels - 1) {
          ring_.release();
        }
#pragma unroll
        for (int i = 0; i < Config::kTokens / 2; ++i) {
          sums[panel][i] += block_sums[i];
        }
      }
      ring_.advance();
    }
  }

  __device__ void issue_panel(PanelSums& sums, int panel, bool continues) const {
    const SharedOperand tile = SharedOperand::at(shared_address(weights(panel)));
#pragma unroll
    for (int step = 0; step < Format::kSteps; ++step) {
      Product::template multiply<Operand>(sums, tile.advanced(step * 32), activations(step),
                                          continues || step > 0);
    }
  }

  __device__ const u8* weights(int panel) const {
    return Shared::weights(ring_.stage(), team_.first_panel + panel);
  }

  __device__ SharedOperand activations(int step) const {
    return Shared::activation_operand(ring_.stage(), step);
  }

  Consumers<Config> team_;
  Ring<Config::kStages, Config::kSlices> ring_;
};

}  // namespace narrowgauge::device
