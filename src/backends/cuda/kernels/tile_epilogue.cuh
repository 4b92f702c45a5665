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
  using Pair = Vector<f32, 2>;

  static constexpr int kOwnTokens = Layout::kOwnTokens;
  /// Gating needs the registers that a larger batch would take.
  static constexpr int kBatch = kOwnTokens % 16 == 0 && !Config::kGated ? 16
                                : kOwnTokens % 8 == 0                   ? 8
                                                                        : kOwnTokens;
  static constexpr int kLaneTokens = ceil_div(Config::kTokens, kWarpSize);

 public:
  /// The sums leave no registers for the channels' scales, so those only come as far as L2 now.
  /// The lanes hold the tokens' scales between them.
  __device__ TileEpilogue(const EpilogueParams& params, TileCorner corner)
      : params_(params), corner_(corner) {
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

  __device__ void store(const Sums& sums, Team team) {
    // Any earlier, the main loop would have waited for the gathered rows' numbers.
    if constexpr (Config::kGathers) {
      load_terms();
    }
    store_from<0>(sums, team);
  }

 private:
  __device__ void load_terms() {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      terms_[i] = load_row_terms<Config>(params_, rows_[i]);
    }
  }

  /// Recurses, so that the scales of all the thread's channels are on their way at once.
  template <int kPair>
  __device__ void store_from(const Sums& sums, Team team) const {
    const Epilogue<Config> epilogue(params_, corner_.channel + team.channel(kPair));
    if constexpr (kPair + 1 < Layout::kOwnPairs) {
      store_from<kPair + 1>(sums, team);
    }
    store_pair<kPair>(sums, team, epilogue);
  }

  template <int kPair>
  __device__ void store_pair(const Sums& sums, Team team, const Epilogue<Config>& epilogue) const {
    const bool is_joined = !Config::kGated && __all_sync(kWholeWarp, epilogue.is_joined());
    int first_token = corner_.token;
    if constexpr (Config::kGated && Config::kPanels > 1 && WeightFormat<Config>::kDecoded) {
      // The compiler would keep every row's offset for the next pair, and run out of registers.
      asm volatile("" : "+r"(first_token));
    }
#pragma unroll
    for (int first = 0; first < kOwnTokens; first += kBatch) {
      Pair batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = epilogue.activate(Layout::at(sums, kPair, first + i), token_terms(first + i));
      }
      const auto token = [&](int i) { return first_token + team.token(first + i); };
      if (is_joined) {
        store_batch<true>(epilogue, batch, token);
      } else {
        store_batch<false>(epilogue, batch, token);
      }
    }
  }

  /// The residual may be the output, so its loads would otherwise wait for each store.
  template <bool kJoined, class Token>
  static __device__ void store_batch(const Epilogue<Config>& epilogue, Pair (&batch)[kBatch],
                                     Token token) {
    if (epilogue.has_residual()) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Pair residual = epilogue.template load_residual<kJoined>(token(i));
        batch[i] = {batch[i][0] + residual[0], batch[i][1] + residual[1]};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      epilogue.template store<kJoined>(token(i), batch[i]);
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
  int rows_[kLaneTokens];
  TokenTerms terms_[kLaneTokens];
};

}  // namespace narrowgauge::device
