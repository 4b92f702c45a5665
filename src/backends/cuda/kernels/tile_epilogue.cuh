#pragma once

#include "epilogue.cuh"
#include "stages.cuh"

namespace narrowgauge::device {

/// The epilogue of a whole tile: each warp's sums go straight from its registers to memory.
template <class Config>
class TileEpilogue {
  using Team = Consumers<Config>;
  using Layout = typename Team::Layout;
  using Sums = typename Team::Sums;

  static constexpr int kOwnTokens = Layout::kOwnTokens;
  static constexpr int kOwnPairs = Layout::kOwnPairs;
  /// Gating needs the registers that a larger batch would take.
  static constexpr int kBatchTokens = (Config::kGated ? 8 : 16) / kOwnPairs;
  static constexpr bool kPairsShareScales = Config::kTokenRows != 0;
  static constexpr int kLaneTokens = ceil_div(Config::kTokens, kWarpSize);

 public:
  /// The sums leave no registers for the channels' scales, so those only come as far as L2 now,
  /// unless all of a thread's pairs have the same. The lanes hold the tokens' scales between them.
  __device__ TileEpilogue(const EpilogueParams& params, TileCorner corner, Team team)
      : params_(params), corner_(corner), team_(team) {
    if constexpr (kPairsShareScales) {
      shared_scales_ = load_pair_scales(params, corner.channel + team.channel(0));
    }
    if (threadIdx.x < Team::kTileChannels && corner.channel + threadIdx.x < params.channels) {
      prefetch_to_l2(params.channel_scales + corner.channel + threadIdx.x);
      if (Config::kExperts && params.bias != nullptr) {
        prefetch_to_l2(params.bias + corner.channel + threadIdx.x);
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      rows_[i] = input_row<Config>(params, corner.token + i * kWarpSize + lane_index());
    }
    if constexpr (!Config::kGathers) {
      load_terms();
    }
  }

  __device__ void store(const Sums& sums) {
    // Any earlier, the main loop would have waited for the gathered rows' numbers.
    if constexpr (Config::kGathers) {
      load_terms();
    }
    const int channel = corner_.channel + team_.channel(0);
#pragma unroll
    for (int pair = 0; pair < kOwnPairs; ++pair) {
      const int even = channel + pair * Layout::kPairSpacing;
      pairs_[pair].load(params_, even,
                        kPairsShareScales ? shared_scales_ : load_pair_scales(params_, even));
    }
    const OutputColumns<Config> columns(params_, channel);
    if (__all_sync(kWholeWarp, columns.are_joined((kOwnPairs - 1) * Layout::kPairSpacing + 2))) {
      store_from<0, true>(sums, columns);
    } else {
      store_from<0, false>(sums, columns);
    }
  }

 private:
  __device__ void load_terms() {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      terms_[i] = load_row_terms<Config>(params_, rows_[i]);
    }
  }

  /// A batch of tokens at a time. The residual may be the output, so its loads would otherwise wait
  /// for each store.
  template <int kFirst, bool kJoined>
  __device__ void store_from(const Sums& sums, OutputColumns<Config> columns) const {
    constexpr int kEnd = kFirst + kBatchTokens < kOwnTokens ? kFirst + kBatchTokens : kOwnTokens;
    constexpr int kCount = (kEnd - kFirst) * kOwnPairs;
    const auto place = [&](int i) {
      return OutputPlace{.token = corner_.token + team_.token(kFirst + i / kOwnPairs),
                         .channel_offset = i % kOwnPairs * Layout::kPairSpacing};
    };

    OutputPair batch[kCount];
#pragma unroll
    for (int own = kFirst; own < kEnd; ++own) {
      const TokenTerms terms = token_terms(own);
#pragma unroll
      for (int pair = 0; pair < kOwnPairs; ++pair) {
        batch[(own - kFirst) * kOwnPairs + pair] =
            pairs_[pair].activate(params_, Layout::at(sums, pair, own), terms);
      }
    }
    if (columns.has_residual()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        batch[i] = sum_of(batch[i], columns.template load_residual<kJoined>(place(i)));
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      columns.template store<kJoined>(place(i), batch[i]);
    }

    if constexpr (kEnd < kOwnTokens) {
      store_from<kEnd, kJoined>(sums, columns);
    }
  }

  __device__ TokenTerms token_terms(int own) const {
    static_assert(!(Config::kTokenRows && Config::kTokenScales), "`own_token` is for channel rows");
    TokenTerms terms;
    if constexpr (Config::kTokenScales) {
      terms.scale = __shfl_sync(kWholeWarp, terms_[own / 8].scale, own_token(own));
    }
    if constexpr (Config::kTokenZeros) {
      terms.zero = __shfl_sync(kWholeWarp, terms_[own / 8].zero, own_token(own));
    }
    if constexpr (Config::kChannelOffsets) {
      terms.sum = __shfl_sync(kWholeWarp, terms_[own / 8].sum, own_token(own));
    }
    return terms;
  }

  const EpilogueParams& params_;
  TileCorner corner_;
  Team team_;
  Vector<f32, 2> shared_scales_ = {};
  int rows_[kLaneTokens];
  TokenTerms terms_[kLaneTokens];
  ChannelPair<Config> pairs_[kOwnPairs];
};

}  // namespace narrowgauge::device
