#pragma once

#include "accumulation.cuh"

namespace narrowgauge::device {

/// The main loop of one warp group on `wgmma`.
template <class Config>
class WgmmaLoop {
  using Format = WeightFormat<Config>;
  using Operand = typename Config::Operand;
  using Shared = Stages<Config>;
  using Team = Consumers<Config>;
  using Sums = typename Team::Sums;
  using ProductSums = typename Team::ProductSums;
  using Product = Wgmma<Config::kTokenRows ? Config::kPanels * kPanelChannels : Config::kTokens>;
  using Accumulation = Select<Config::kPromotes != 0, Promotion<Config>, RunningSums<Config>>;

  /// Decoded weights take turns in two sets of registers, as a running product still reads one.
  static constexpr int kHalfSteps = Format::kDecoded ? Format::kSteps / 2 : Format::kSteps;
  static constexpr int kBatchSteps =
      kHalfSteps < Accumulation::kSteps ? kHalfSteps : Accumulation::kSteps;

  /// Two groups can otherwise fall into step, and then both add while the tensor cores idle. Groups
  /// that decode gain nothing by it.
  static constexpr bool kTakesTurns =
      Config::kPromotes && !Format::kDecoded && Config::kGroups == 2 && Config::kSlices == 1;

  /// The weights of some steps, as the tensor cores take them.
  struct Batch {
    Select<Format::kDecoded, Words, SharedOperand> operands[kBatchSteps];
  };

 public:
  __device__ explicit WgmmaLoop(Team team)
      : team_(team), ring_(Shared::start_consuming(team.slice)), turns_(team.group) {}

  /// Sets `sums` to the product over this slice's next `blocks` stages, at least one.
  ///
  /// One batch of products is always left running while the next is decoded, so a stage is released
  /// during the next.
  __device__ void run(Sums& sums, int blocks) {
    Accumulation accumulation(sums, team_);
    int block = 0;
#pragma unroll 1
    do {
      ring_.wait_until_filled();
      if constexpr (Config::kGathers) {
        // These rows came by `cp.async`, whose threads cannot wait to do this themselves.
        show_to_tensor_cores();
      }
#pragma unroll
      for (int product = 0; product < Team::Layout::kProducts; ++product) {
        const Strip<Format> strip = load_strip(product);
#pragma unroll
        for (int step = 0; step < Format::kSteps; step += kBatchSteps) {
          const Place place = {.block = block, .product = product, .step = step};
          const Batch batch = fetch(strip, place);
          issue(accumulation.target(place), batch, place);
          accumulation.take_scales(strip, ring_.stage(), place);
          wgmma_wait<1>();
          if (product == 0 && step == 0 && block > 0) {
            release_previous();
          }
        }
      }
      ring_.advance();
    } while (++block < blocks);
    wgmma_wait<0>();
    release_previous();
    accumulation.finish();
  }

 private:
  /// Codes that the tensor cores read for themselves stay in shared memory.
  __device__ Strip<Format> load_strip(int product) const {
    Strip<Format> strip;
    if constexpr (Format::kDecoded) {
      strip.load_from_tile(weights(product), team_.warp);
    } else if constexpr (Config::kTokenRows) {
      strip.load_first_scales(ring_.stage().block_scales(team_.first_panel));
    } else {
      strip.load_side(weights(product) + Format::tile().side_offset(team_.warp));
    }
    return strip;
  }

  __device__ Batch fetch(const Strip<Format>& strip, Place place) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      if constexpr (Format::kDecoded) {
        batch.operands[i] = strip.template fragment<Accumulation::kGain>(place.step + i);
        pin(batch.operands[i].items);
      } else {
        const u8* lines = weights(Config::kTokenRows ? 0 : place.product);
        batch.operands[i] = SharedOperand::at(lines).advanced((place.step + i) * 32);
      }
    }
    return batch;
  }

  __device__ void issue(ProductSums& sums, const Batch& batch, Place place) const {
    turns_.take();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      const SharedOperand tokens = activations(place.step + i);
      const bool continues = Accumulation::continues(place) || i > 0;
      if constexpr (Config::kTokenRows) {
        const int first_row = team_.first_token + place.product * kProductRows;
        const SharedOperand rows = tokens.advanced(first_row * kLineBytes);
        Product::template multiply<Operand>(sums, rows, batch.operands[i], continues);
      } else {
        Product::template multiply<Operand>(sums, batch.operands[i], tokens, continues);
      }
    }
    wgmma_commit();
    turns_.pass();
  }

  __device__ void release_previous() const {
    if constexpr (Format::kTokenGroups) {
      __syncwarp();
    }
    ring_.release_previous();
  }

  __device__ const u8* weights(int panel) const {
    return ring_.stage().weights(team_.first_panel + panel);
  }

  __device__ SharedOperand activations(int step) const {
    return SharedOperand::at(ring_.stage().activations())
        .advanced(Shared::activation_offset(0, step * 2));
  }

  Team team_;
  typename Shared::ConsumerCursor ring_;
  Select<kTakesTurns, Turns, NoTurns> turns_;
};

}  // namespace narrowgauge::device
