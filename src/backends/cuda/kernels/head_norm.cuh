#pragma once

#include "head_share.cuh"

namespace narrowgauge::device {

/// What a norm learns about each of `kCount` spans of channels.
template <int kCount>
struct Moments {
  Floats<kCount> means = {};
  Floats<kCount> factors = {};

  /// `average(term)` gives each span's mean of `term(span, x)`.
  template <bool kCentres, class Average>
  static __device__ Moments of(Average average, float epsilon) {
    Moments moments;
    if constexpr (kCentres) {
      moments.means = average([](int, float x) { return x; });
    }
    const Floats<kCount> variances = average([&](int span, float x) {
      const float deviation = x - moments.means[span];
      return deviation * deviation;
    });
#pragma unroll
    for (int span = 0; span < kCount; ++span) {
      moments.factors[span] = rsqrtf(variances[span] + epsilon);
    }
    return moments;
  }

  __device__ float standardize(int span, float x) const {
    return (x - means[span]) * factors[span];
  }
};

/// See `HeadNorm` on the host. The whole block must take part in all of it.
template <class Config>
class HeadNormHook {
  using Share = HeadShare<Config>;
  using Params = CacheAppendParams;
  using Values = typename Share::Values;

 public:
  /// A norm over all heads reads them here, before any is overwritten.
  __device__ explicit HeadNormHook(const Params& params) {
    if constexpr (Config::kNormSpansHeads) {
      of_parts_ = measure_parts(params);
    }
  }

  __device__ void apply(const Share& share, Values& values) const {
    // These arrive while the team is adding up.
    Values weights;
    Values biases;
    load_table(share, share.part.weight, 1.0F, weights);
    load_table(share, share.part.bias, 0.0F, biases);

    Moments<Share::kHeads> moments;
    if constexpr (Config::kNormSpansHeads) {
      moments = moments_of_part(share);
    } else {
      moments = measure_heads(share, values);
    }
    if (share.part_index != Params::kValues) {
      Share::for_each([&](int index, int side) {
        float& value = values[index][side];
        value = fmaf(moments.standardize(index, value), weights[index][side], biases[index][side]);
      });
    }
  }

 private:
  /// The queries and the keys.
  static constexpr int kParts = 2;

  static __device__ void load_table(const Share& share, const float* table, float otherwise,
                                    Values& entries) {
    Share::for_each([&](int index, int side) {
      const bool exists = Config::kDistinctHeads ? share.has(index, side) : share.has_channel(side);
      const int entry = Config::kDistinctHeads ? share.column(index, side) : share.channels[side];
      entries[index][side] = table != nullptr && exists ? table[entry] : otherwise;
    });
  }

  static __device__ Moments<Share::kHeads> measure_heads(const Share& share, const Values& values) {
    const float per_channel = __fdividef(1, share.part.size);
    const auto average = [&](auto term) {
      const auto own = [&](int index, int side) { return term(index, values[index][side]); };
      return multiply_all(share.over_channels(Sum{}, own), per_channel);
    };
    return Moments<Share::kHeads>::template of<Config::kCentres>(average, share.params.epsilon);
  }

  static __device__ Moments<kParts> measure_parts(const Params& params) {
    using T = typename Config::Element;
    constexpr int kThreads = Config::kThreads;
    const auto average = [&](auto term) {
      Floats<kParts> own = {};
#pragma unroll
      for (int index = 0; index < kParts; ++index) {
        const PartParams& part = params.parts[index];
        const T* const row = part.source.row<T>(blockIdx.x);
        const int columns = part.heads * part.size;
#pragma unroll 8
        for (int column = threadIdx.x; column < columns; column += kThreads) {
          own[index] += term(index, Share::clipped(params, row[column]));
        }
        own[index] = __fdividef(own[index], columns);
      }
      return reduce_teams<kThreads, kThreads / kWarpSize>(own, Sum{});
    };
    return Moments<kParts>::template of<Config::kCentres>(average, params.epsilon);
  }

  __device__ Moments<Share::kHeads> moments_of_part(const Share& share) const {
    const auto of_part = [&](const Floats<kParts>& numbers) {
      return share.part_index == Params::kQueries ? numbers[0] : numbers[1];
    };
    Moments<Share::kHeads> moments;
#pragma unroll
    for (int index = 0; index < Share::kHeads; ++index) {
      moments.means[index] = of_part(of_parts_.means);
      moments.factors[index] = of_part(of_parts_.factors);
    }
    return moments;
  }

  Moments<kParts> of_parts_;
};

}  // namespace narrowgauge::device
