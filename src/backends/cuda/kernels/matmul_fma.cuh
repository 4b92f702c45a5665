#pragma once

#include "epilogue.cuh"
#include "mma.cuh"
#include "search.cuh"
#include "weight_format.cuh"

namespace narrowgauge::device {

/// The product on plain fp32 FMA, for what the tensor cores cannot do exactly: fp32 activations,
/// and float weights of another type than the input. It takes any shape and alignment.
///
/// A warp owns `kChannels` x `kTokens` outputs, and its lanes share out K.
template <class Config>
struct FmaMatmul {
  using Params = MatmulParams;
  using Format = WeightFormat<Config>;
  using Input = typename Config::Input;

  static constexpr int kChannels = Config::kWarpChannels;
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kThreads = kStripChannels / kChannels * kWarpSize;
  static constexpr int kBlocksPerSm = 3;
  static_assert(kChannels / 2 * kTokens <= kWarpSize, "each pair of outputs needs a lane");

  using Total = Accumulator<Input>;
  using Sums = Total[kTokens][kChannels];

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();

    const int token_groups = ceil_div(params.epilogue.tokens, kTokens);
    const int first_token = blockIdx.x % token_groups * kTokens;
    const int first_channel = blockIdx.x / token_groups * kStripChannels + warp_index() * kChannels;

    if constexpr (Config::kExperts) {
      multiply_experts(params, first_token, first_channel);
    } else {
      multiply(params, first_token, first_channel);
    }
  }

 private:
  /// Each expert that has some of the warp's tokens takes a turn.
  static __device__ void multiply_experts(const Params& params, int first_token,
                                          int first_channel) {
    const ExpertParams& experts = params.experts;
    const int end_token = first_token + kTokens;
    for (int token = first_token; token < end_token;) {
      const int index = first_at_least(experts.ends, 0, experts.count, token + 1);
      if (index == experts.count) {
        return;
      }
      token = max(token, experts.starts[index]);
      const Expert expert = {.index = index, .end = min(end_token, experts.ends[index])};
      if (token < expert.end) {
        const Params part = {.input = params.input,
                             .weight = weight_of<Config>(params, index),
                             .epilogue = epilogue_of<Config>(params, expert)};
        multiply(part, token, first_channel);
      }
      token = expert.end;
    }
  }

  static __device__ void multiply(const Params& params, int first_token, int first_channel) {
    Sums sums = {};
    accumulate(params, first_token, first_channel, sums);

    const Vector<Total, 2> pair = deal_pairs_to_lanes(sums);
    if (lane_index() < kChannels / 2 * kTokens) {
      const int token = first_token + lane_index() / (kChannels / 2);
      const int channel = first_channel + lane_index() % (kChannels / 2) * 2;
      const Epilogue<Config> epilogue(params.epilogue, channel);
      const TokenTerms terms = load_token_terms<Config>(params.epilogue, token);
      epilogue.finish(token, pair, terms, epilogue.addend(token));
    }
  }

  static __device__ void accumulate(const Params& params, int first_token, int first_channel,
                                    Sums& sums) {
    const i64 first_tile = i64{first_channel / kPanelChannels} * params.weight.blocks;
    int rows[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      rows[t] = input_row<Config>(params.epilogue, first_token + t);
    }
#pragma unroll 2
    for (int k = lane_index(); k < params.input.columns; k += kWarpSize) {
      Total inputs[kTokens];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        inputs[t] = input_at(params, rows[t], k);
      }
      const u8* tile =
          params.weight.tiles + (first_tile + k / Format::kColumns) * Format::kTileBytes;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const int channel = first_channel % kPanelChannels + c;
        const auto weight =
            static_cast<Total>(Format::value_at(tile, channel, k % Format::kColumns));
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          sums[t][c] += weight * inputs[t];
        }
      }
    }
  }

  static __device__ Total input_at(const Params& params, int token, int k) {
    const u8* row = params.input.values + token * params.input.row_bytes;
    float value = to_float(reinterpret_cast<const Input*>(row)[k]);
    if constexpr (Format::kTokenGroups) {
      const EpilogueParams& scales = params.epilogue;
      value *= scales.token_scales[token * scales.token_stride + k / Format::kColumns];
    }
    return static_cast<Total>(value);
  }

  static __device__ f32 sum_lanes(f32 value) {
    return reduce_lanes(value, Sum());
  }
  static __device__ i32 sum_lanes(i32 value) {
    return __reduce_add_sync(kWholeWarp, value);
  }

  /// Sums over the lanes, and gives lane i the i-th pair of neighbouring channels.
  static __device__ Vector<Total, 2> deal_pairs_to_lanes(const Sums& sums) {
    Vector<Total, 2> pair = {};
#pragma unroll
    for (int i = 0; i < kTokens * kChannels; ++i) {
      const Total total = sum_lanes(sums[i / kChannels][i % kChannels]);
      if (lane_index() == i / 2) {
        pair[i % 2] = total;
      }
    }
    return pair;
  }
};

}  // namespace narrowgauge::device
