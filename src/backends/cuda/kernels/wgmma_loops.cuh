#pragma once

#include "pipeline.cuh"
#include "weight_format.cuh"
#include "wgmma.cuh"

namespace narrowgauge::device {

/// The shared memory of the `wgmma` matmul: a ring whose every stage holds one block along K, of
/// `kTokens` rows of activations and of `kTilePanels` panels of weights.
template <class Config>
struct Stages {
  using Format = WeightFormat<Config>;
  using Position = Ring<Config::kStages, Config::kCluster>;

  static constexpr int kTilePanels = Config::kGroups * Config::kPanels;
  static constexpr int kLineSteps = kLineBytes / 32;
  static constexpr int kBoxes = Format::kSteps / kLineSteps;
  static constexpr int kBoxBytes = Config::kTokens * kLineBytes;
  static constexpr int kActivationBytes = kBoxes * kBoxBytes;
  static constexpr int kWeightBytes = kTilePanels * Format::kTileBytes;

  static __device__ u8* activations(int stage) {
    return dynamic_shared_memory() + stage * kActivationBytes;
  }

  static __device__ u8* weights(int stage, int panel) {
    return activations(Config::kStages) + stage * kWeightBytes + panel * Format::kTileBytes;
  }

  static __device__ Position start() {
    return Position(shared_address(weights(Config::kStages, 0)));
  }

  static __device__ SharedOperand activation_operand(int stage, int step) {
    const u32 offset = step / kLineSteps * kBoxBytes + step % kLineSteps * 32;
    return SharedOperand::at(shared_address(activations(stage))).advanced(offset);
  }
};

/// The main loop of one warp group, which owns `kPanels` panels of the tile.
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

  __device__ explicit WgmmaLoop(int warp)
      : ring_(Shared::start()),
        first_panel_(warp / kGroupWarps * kPanels),
        strip_(warp % kGroupWarps) {}

  /// Sets `sums` to the product over the next `blocks` stages.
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
    for (int piece = 0; piece < 2 * kPanels; ++piece) {
      const int panel = piece % kPanels;
      const int half = piece / kPanels;
      Words fragments[Format::kHalfSteps];
      decode_half(fragments, panel, half);

      wgmma_begin();
#pragma unroll
      for (int i = 0; i < Format::kHalfSteps; ++i) {
        const int step = half * Format::kHalfSteps + i;
        const SharedOperand activations = Shared::activation_operand(ring_.stage(), step);
        Product::template multiply<Operand>(sums[panel], fragments[i], activations,
                                            continues || step > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (piece == 0 && continues) {
        ring_.release_previous();
      }
    }
  }

  __device__ void decode_half(Words (&fragments)[Format::kHalfSteps], int panel, int half) const {
    const u8* tile = Shared::weights(ring_.stage(), first_panel_ + panel);
    const auto* strip = reinterpret_cast<const Words*>(tile + strip_ * Format::kStripBytes);
    const Words words = strip[half * kWarpSize + lane_index()];
    const int channel = strip_ * kStripChannels + lane_index() / 4 * 2;
#pragma unroll
    for (int i = 0; i < Format::kHalfSteps; ++i) {
      fragments[i] = Format::decode(words, i);
      if constexpr (Format::kGroups > 0) {
        const int group = (half * Format::kHalfSteps + i) / Format::kGroupSteps;
        fragments[i] = Format::scaled(fragments[i], Format::scales_at(tile, channel, group));
      }
      pin(fragments[i].items);
    }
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
          ring_.release(ring_.stage());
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
    const u8* tile = Shared::weights(ring_.stage(), first_panel_ + panel);
    const SharedOperand weights = SharedOperand::at(shared_address(tile));
#pragma unroll
    for (int step = 0; step < Format::kSteps; ++step) {
      const SharedOperand activations = Shared::activation_operand(ring_.stage(), step);
      Product::template multiply<Operand>(sums, weights.advanced(step * 32), activations,
                                          continues || step > 0);
    }
  }

  typename Shared::Position ring_;
  int first_panel_;
  int strip_;
};

}  // namespace narrowgauge::device
