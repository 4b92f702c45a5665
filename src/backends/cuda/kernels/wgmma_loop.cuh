#pragma once

#include "stages.cuh"
#include "strip.cuh"
#include "wgmma.cuh"

namespace narrowgauge::device {

/// The main loop of one warp group on `wgmma`.
template <class Config>
class WgmmaLoop {
  using Format = WeightFormat<Config>;
  using Operand = typename Config::Operand;
  using Shared = Stages<Config>;
  using Team = Consumers<Config>;
  using Sums = typename Team::Sums;
  using PanelSums = typename Team::PanelSums;
  using Product = Wgmma<Config::kTokens>;

  static constexpr int kPanels = Config::kPanels;

 public:
  __device__ explicit WgmmaLoop(Team team)
      : team_(team), ring_(Shared::template start<Config::kSlices>(team.slice)) {}

  /// Sets `sums` to the product over this slice's next `blocks` stages, at least one.
  __device__ void run(Sums& sums, int blocks) {
    __builtin_assume(blocks > 0);
    if constexpr (Config::kPromotes) {
      run_promoting(sums, blocks);
    } else {
      run_overlapped(sums, blocks);
    }
  }

 private:
  /// One batch of products is always left running, so a stage is released during the next. Half a
  /// strip is decoded while the tensor cores work on the half before it.
  __device__ void run_overlapped(Sums& sums, int blocks) {
    constexpr int kBatchSteps = Format::kDecoded ? Format::kSteps / 2 : Format::kSteps;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ring_.wait_until_filled();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Strip<Format> strip = load_strip(panel);
#pragma unroll
        for (int step = 0; step < Format::kSteps; step += kBatchSteps) {
          issue<kBatchSteps, Config::kGain>(sums[panel], {strip, panel, step}, block + step > 0);
          wgmma_wait<1>();
          if (panel == 0 && step == 0 && block > 0) {
            ring_.release_previous();
          }
        }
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

  /// FP8 products keep only about 13 bits of a sum, so each group's is moved into true fp32, and
  /// takes its scales on the way. While one warp group adds, another has the tensor cores.
  __device__ void run_promoting(Sums& sums, int blocks) {
    Team::clear(sums);
    PanelSums group_sums;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ring_.wait_until_filled();
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Strip<Format> strip = load_strip(panel);
#pragma unroll
        for (int step = 0; step < Format::kSteps; step += Format::kGroupSteps) {
          const bool is_last = panel == kPanels - 1 && step + Format::kGroupSteps == Format::kSteps;
          pin(group_sums);
          issue<Format::kGroupSteps, 0>(group_sums, {strip, panel, step}, false);
          wgmma_wait<0>();
          pin(group_sums);
          if (is_last && !Format::kTokenGroups) {
            ring_.release();
          }
          promote(sums[panel], group_sums, {strip.scale(step, 0), strip.scale(step, 1)});
        }
      }
      if constexpr (Format::kTokenGroups) {
        __syncwarp();
        ring_.release();
      }
      ring_.advance();
    }
  }

  __device__ void promote(PanelSums& sums, const PanelSums& group_sums,
                          Vector<f32, 2> channel_scales) const {
#pragma unroll
    for (int i = 0; i < Config::kTokens / 2; ++i) {
      const float token_scale = Shared::token_scale(ring_.stage(), own_token(i / 4 * 2 + i % 2));
      sums[i] += group_sums[i] * (channel_scales[i % 4 / 2] * token_scale);
    }
  }

  /// Codes that the tensor cores read for themselves stay in shared memory.
  __device__ Strip<Format> load_strip(int panel) const {
    Strip<Format> strip;
    if constexpr (Format::kDecoded) {
      strip.load_from_tile(weights(panel), team_.strip);
    } else {
      strip.load_side(weights(panel) + Format::tile().side_offset(team_.strip));
    }
    return strip;
  }

  struct Batch {
    const Strip<Format>& strip;
    int panel;
    int first_step;
  };

  template <int kSteps, int kGain>
  __device__ void issue(PanelSums& sums, Batch batch, bool continues) const {
    Select<Format::kDecoded, Words, SharedOperand> operands[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const int step = batch.first_step + i;
      if constexpr (Format::kDecoded) {
        operands[i] = batch.strip.template fragment<kGain>(step);
        pin(operands[i].items);
      } else {
        operands[i] = SharedOperand::at(shared_address(weights(batch.panel))).advanced(step * 32);
      }
    }
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      Product::template multiply<Operand>(sums, operands[i], activations(batch.first_step + i),
                                          continues || i > 0);
    }
    wgmma_commit();
  }

  __device__ const u8* weights(int panel) const {
    return Shared::weights(ring_.stage(), team_.first_panel + panel);
  }

  __device__ SharedOperand activations(int step) const {
    return SharedOperand::at(shared_address(Shared::activations(ring_.stage())))
        .advanced(Shared::activation_offset(0, step * 2));
  }

  Team team_;
  typename Shared::template Position<Config::kSlices> ring_;
};

}  // namespace narrowgauge::device
