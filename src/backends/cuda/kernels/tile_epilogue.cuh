#pragma once

#include "epilogue.cuh"

namespace narrowgauge::device {

/// The epilogue of a warp's `wgmma` sums, straight from registers to memory. A thread holds two
/// neighbouring channels of two of every eight tokens.
template <class Config>
class TileEpilogue {
  using Pair = typename Epilogue<Config>::Pair;

  static constexpr int kTokens = Config::kTokens;
  static constexpr int kOwnTokens = kTokens / 4;
  static constexpr int kBatch = kOwnTokens % 16 == 0 ? 16 : kOwnTokens % 8 == 0 ? 8 : kOwnTokens;
  static constexpr int kLaneScales = ceil_div(kTokens, kWarpSize);

 public:
  /// The lanes load the tile's token scales between them, all at once.
  __device__ TileEpilogue(const EpilogueParams& params, int first_token)
      : params_(params), first_token_(first_token) {
#pragma unroll
    for (int i = 0; i < kLaneScales; ++i) {
      scales_[i] = load_token_scale<Config>(params, first_token + i * kWarpSize + lane_index());
    }
  }

  template <class T>
  __device__ void store(const T (&sums)[kTokens / 2], int channel) const {
    const Epilogue<Config> epilogue(params_, channel);
    const bool is_joined = !Config::kGated && __all_sync(kWholeWarp, epilogue.is_joined());
#pragma unroll
    for (int first = 0; first < kOwnTokens; first += kBatch) {
      Pair batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int even = (first + i) / 2 * 4 + i % 2;
        const Pair pair = {static_cast<f32>(sums[even]), static_cast<f32>(sums[even + 2])};
        batch[i] = epilogue.activate(pair, token_scale(first + i));
      }
      if (is_joined) {
        store_batch<true>(epilogue, batch, first);
      } else {
        store_batch<false>(epilogue, batch, first);
      }
    }
  }

 private:
  /// The residual may be the output, so its loads would otherwise wait for each store.
  template <bool kJoined>
  __device__ void store_batch(const Epilogue<Config>& epilogue, Pair (&batch)[kBatch],
                              int first) const {
    if (epilogue.has_residual()) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Pair residual =
            epilogue.template load_residual<kJoined>(first_token_ + row_of(first + i));
        batch[i] = {batch[i][0] + residual[0], batch[i][1] + residual[1]};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      epilogue.template store<kJoined>(first_token_ + row_of(first + i), batch[i]);
    }
  }

  static __device__ int row_of(int own_token) {
    return own_token / 2 * 8 + own_token % 2 + lane_index() % 4 * 2;
  }

  __device__ float token_scale(int own_token) const {
    if constexpr (sizeof(typename Config::Input) == 1) {
      return __shfl_sync(kWholeWarp, scales_[own_token / 8], row_of(own_token));
    } else {
      return 1.0F;
    }
  }

  const EpilogueParams& params_;
  int first_token_;
  float scales_[kLaneScales];
};

}  // namespace narrowgauge::device
