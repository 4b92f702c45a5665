#pragma once

#include "expert_views.cuh"
#include "output_columns.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

struct Identity {
  static __device__ float of(float x) { return x; }
};

struct Relu {
  static __device__ float of(float x) { return MaxOrNan()(x, 0.0F); }
};

__device__ inline float times_sigmoid(float x, float argument) {
  return __fdividef(x, 1.0F + __expf(-argument));
}

struct Silu {
  static __device__ float of(float x) { return times_sigmoid(x, x); }
};

struct Gelu {
  static __device__ float of(float x) { return 0.5F * x * (1.0F + erff(x * 0.70710678F)); }
};

struct GeluTanh {
  /// (1 + tanh(u)) / 2 is sigmoid(2u).
  static __device__ float of(float x) {
    return times_sigmoid(x, 1.59576912F * (x + 0.044715F * x * x * x));
  }
};

/// gpt-oss's form of SwiGLU.
struct ClampedGate {
  float limit;
  float alpha;

  __device__ float of(float gate, float linear) const {
    const float g = MinOrNan()(gate, limit);
    const float u = MinOrNan()(MaxOrNan()(linear, -limit), limit);
    return __fmul_rn(u + 1.0F, times_sigmoid(g, alpha * g));
  }
};

/// What quantized activations bring for a whole token.
struct TokenTerms {
  float scale = 1.0F;
  i32 zero = 0;
  /// Of the values before they were quantized.
  float sum = 0.0F;
};

template <class Config>
__device__ inline TokenTerms load_row_terms(const EpilogueParams& params, int row) {
  const i64 index = row * params.token_stride;
  TokenTerms terms;
  if constexpr (Config::kTokenScales) {
    terms.scale = params.token_scales[index];
  }
  if constexpr (Config::kTokenZeros) {
    terms.zero = params.token_zeros[index];
  }
  if constexpr (Config::kTokenScales && Config::kChannelOffsets) {
    terms.sum = params.token_sums[row];
  }
  return terms;
}

template <class Config>
__device__ inline TokenTerms load_token_terms(const EpilogueParams& params, int token) {
  return load_row_terms<Config>(params, input_row<Config>(params, token));
}

/// Of an even channel and the next.
__device__ inline Vector<f32, 2> load_pair_scales(const EpilogueParams& params, int channel) {
  const auto load = [&](int own) { return own < params.channels ? params.channel_scales[own] : 0; };
  return {load(channel), load(channel + 1)};
}

/// Turns the sums of an even channel and the next into their outputs, up to the residual.
template <class Config>
class ChannelPair {
  using Activation = typename Config::Activation;

 public:
  /// Loading is a step of its own so that kernels can hide its latency.
  __device__ void load(const EpilogueParams& params, int channel) {
    load(params, channel, load_pair_scales(params, channel));
  }

  __device__ void load(const EpilogueParams& params, int channel, Vector<f32, 2> scales) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = channel + i < params.channels;
      scales_[i] = scales[i] * params.sum_factor;
      weight_sums_[i] = Config::kTokenZeros && exists ? params.weight_sums[channel + i] : 0;
      offsets_[i] = Config::kChannelOffsets && exists ? params.channel_offsets[channel + i] : 0.0F;
      biases_[i] = exists && params.bias != nullptr ? params.bias[channel + i] : 0.0F;
    }
  }

  template <class Total>
  __device__ OutputPair activate(const EpilogueParams& params, Vector<Total, 2> sums,
                                 TokenTerms token) const {
    const auto capped = [&](float x) {
      return Config::kCapped ? params.softcap * tanhf(x * params.inverse_softcap) : x;
    };
    const float even = dequantize(sums[0], token, 0);
    const float odd = dequantize(sums[1], token, 1);
    if constexpr (Config::kClampedGating) {
      return {capped(ClampedGate{params.gate_limit, params.gate_alpha}.of(even, odd)), 0.0F};
    } else if constexpr (Config::kGated) {
      return {capped(Activation::of(even) * odd), 0.0F};
    } else {
      return {capped(Activation::of(even)), capped(Activation::of(odd))};
    }
  }

 private:
  template <class Total>
  __device__ float dequantize(Total sum, TokenTerms token, int i) const {
    Select<Config::kTokenZeros != 0, i64, Total> centred = sum;
    if constexpr (Config::kTokenZeros) {
      centred -= i64{token.zero} * weight_sums_[i];
    }
    if constexpr (OutputColumns<Config>::kRaw) {
      return __int_as_float(static_cast<i32>(centred));
    } else {
      const float addend =
          Config::kChannelOffsets ? fmaf(offsets_[i], token.sum, biases_[i]) : biases_[i];
      return static_cast<f32>(centred) * scales_[i] * token.scale + addend;
    }
  }

  float scales_[2];
  float offsets_[2];
  float biases_[2];
  i32 weight_sums_[2];
};

/// All the steps from one pair's sums to memory, token by token.
template <class Config>
class Epilogue {
 public:
  __device__ Epilogue(const EpilogueParams& params, int channel)
      : params_(params), columns_(params, channel) {
    pair_.load(params, channel);
  }

  /// The residual of one token, or zeros if there is none.
  __device__ OutputPair addend(int token) const {
    return columns_.has_residual() ? columns_.load_residual({token}) : OutputPair{};
  }

  template <class Total>
  __device__ void finish(int token, Vector<Total, 2> sums, TokenTerms terms,
                         OutputPair addend) const {
    const OutputPair values = pair_.activate(params_, sums, terms);
    columns_.store({token}, OutputColumns<Config>::kRaw ? values : sum_of(values, addend));
  }

 private:
  const EpilogueParams& params_;
  OutputColumns<Config> columns_;
  ChannelPair<Config> pair_;
};

}  // namespace narrowgauge::device
