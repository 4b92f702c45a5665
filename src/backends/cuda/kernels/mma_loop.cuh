#pragma once

#include "stages.cuh"
#include "strip.cuh"

namespace narrowgauge::device {

/// The main loop of one warp on `mma.sync`. It leaves its sums where `wgmma` would.
template <class Config>
class MmaLoop {
  using Format = WeightFormat<Config>;
  using Shared = Stages<Config>;

  static constexpr bool kScalesSums =
      kSame<typename Config::Operand, e4m3> && (Format::kHasScales || Format::kTokenGroups);

 public:
  __device__ explicit MmaLoop(Consumers<Config> team)
      : team_(team), ring_(Shared::start_consuming(team.slice)) {}

  /// Sets `sums` to the product over this slice's next `blocks` stages.
  __device__ void run(typename Consumers<Config>::Sums& sums, int blocks) {
    clear(sums);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ring_.wait_until_filled();
      Strip<Format> strips[Config::kPanels];
#pragma unroll
      for (int panel = 0; panel < Config::kPanels; ++panel) {
        const u8* tile = ring_.stage().weights(team_.first_panel + panel);
        strips[panel].load_from_tile(tile, team_.warp);
      }
      multiply_strips<kScalesSums>(strips, Activations{ring_.stage()}, sums);
      __syncwarp();
      ring_.release();
      ring_.advance();
    }
    if constexpr (Strip<Format>::kScaledUnit != 1) {
      multiply_by(sums, Strip<Format>::kScaledUnit);
    }
  }

 private:
  struct Activations {
    Stage<Config> stage;

    __device__ Words load(int eight, int step) const {
      const int offset = Shared::activation_offset(lane_index() % 8, step * 2 + lane_index() / 8);
      return load_matrices(shared_address(stage.activations()) + offset + eight * 8 * kLineBytes);
    }

    __device__ float scale(int eight, int i) const {
      return stage.token_scale(own_token(eight * 2 + i));
    }
  };

  Consumers<Config> team_;
  typename Shared::ConsumerCursor ring_;
};

}  // namespace narrowgauge::device
