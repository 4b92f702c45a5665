#pragma once

#include "expert_views.cuh"
#include "memory.cuh"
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

/// Turns the sums of an even channel and the next into outputs, token by token. Channels and tokens
/// past the end are ignored. Loading is a step of its own so that kernels can hide its latency.
template <class Config>
class Epilogue {
  /// Raw sums travel through the same steps as the bits of an fp32 output.
  static constexpr bool kRaw = kSame<typename Config::Output, i32>;
  using Output = Select<kRaw, f32, typename Config::Output>;
  using Activation = typename Config::Activation;
  using Word = Bits<Vector<Output, 2>>;

 public:
  using Pair = Vector<f32, 2>;

  __device__ Epilogue(const EpilogueParams& params, int channel)
      : params_(params), column_(Config::kGated ? channel / 2 : channel) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = channel + i < params.channels;
      scales_[i] = exists ? params.channel_scales[channel + i] * params.sum_factor : 0.0F;
      weight_sums_[i] = Config::kTokenZeros && exists ? params.weight_sums[channel + i] : 0;
      offsets_[i] = Config::kChannelOffsets && exists ? params.channel_offsets[channel + i] : 0.0F;
      biases_[i] = exists && params.bias != nullptr ? params.bias[channel + i] : 0.0F;
      tokens_[i] = exists && !(Config::kGated && i == 1) ? params.tokens : 0;
    }
  }

  /// Whether both outputs exist and can move as one word. Passing it on as `kJoined` is optional.
  __device__ bool is_joined() const {
    return params_.aligned_pairs && tokens_[1] > 0;
  }

  __device__ bool has_residual() const {
    return !kRaw && params_.residual != nullptr;
  }

  template <bool kJoined = false>
  __device__ Pair load_residual(int token) const {
    const Output* source = place_in(params_.residual, params_.residual_row_bytes, token);
    if constexpr (kJoined) {
      const Word word = load_if(token < tokens_[0], reinterpret_cast<const Word*>(source));
      const auto pair = bit_cast<Vector<Output, 2>>(word);
      return {to_float(pair[0]), to_float(pair[1])};
    } else {
      return {to_float(load_if(token < tokens_[0], source)),
              Config::kGated ? 0.0F : to_float(load_if(token < tokens_[1], source + 1))};
    }
  }

  /// Everything up to the residual.
  template <class Total>
  __device__ Pair activate(Vector<Total, 2> sums, TokenTerms token) const {
    const float even = dequantize(sums[0], token, 0);
    const float odd = dequantize(sums[1], token, 1);
    if constexpr (Config::kClampedGating) {
      return {capped(ClampedGate{params_.gate_limit, params_.gate_alpha}.of(even, odd)), 0.0F};
    } else if constexpr (Config::kGated) {
      return {capped(Activation::of(even) * odd), 0.0F};
    } else {
      return {capped(Activation::of(even)), capped(Activation::of(odd))};
    }
  }

  template <bool kJoined = false>
  __device__ void store(int token, Pair values) const {
    Output* destination = place_in(params_.output, params_.output_row_bytes, token);
    if constexpr (kJoined) {
      store_if(token < tokens_[0], reinterpret_cast<Word*>(destination), join(values));
    } else {
      store_if(token < tokens_[0], destination, from_float<Output>(values[0]));
      if constexpr (!Config::kGated) {
        store_if(token < tokens_[1], destination + 1, from_float<Output>(values[1]));
      }
    }
  }

  /// The residual of one token, or zeros if there is none.
  __device__ Pair addend(int token) const {
    return has_residual() ? load_residual(token) : Pair{};
  }

  /// All the remaining steps for one token.
  template <class Total>
  __device__ void finish(int token, Vector<Total, 2> sums, TokenTerms terms, Pair addend) const {
    const Pair values = activate(sums, terms);
    store(token, kRaw ? values : Pair{values[0] + addend[0], values[1] + addend[1]});
  }

 private:
  template <class Total>
  __device__ float dequantize(Total sum, TokenTerms token, int i) const {
    Select<Config::kTokenZeros != 0, i64, Total> centred = sum;
    if constexpr (Config::kTokenZeros) {
      centred -= i64{token.zero} * weight_sums_[i];
    }
    if constexpr (kRaw) {
      return __int_as_float(static_cast<i32>(centred));
    } else {
      const float addend =
          Config::kChannelOffsets ? fmaf(offsets_[i], token.sum, biases_[i]) : biases_[i];
      return static_cast<f32>(centred) * scales_[i] * token.scale + addend;
    }
  }

  __device__ float capped(float x) const {
    return Config::kCapped ? params_.softcap * tanhf(x * params_.inverse_softcap) : x;
  }

  static __device__ Word join(Pair values) {
    if constexpr (kSame<Output, f32>) {
      return bit_cast<Word>(values);
    } else {
      return pack_pair<Output>(values[0], values[1]);
    }
  }

  __device__ Output* place_in(const u8* matrix, i64 row_bytes, u32 token) const {
    u8* column = const_cast<u8*>(matrix) + column_ * sizeof(Output);
    return reinterpret_cast<Output*>(column + token * row_bytes);
  }

  const EpilogueParams& params_;
  int column_;
  float scales_[2];
  float offsets_[2];
  float biases_[2];
  i32 weight_sums_[2];
  /// How many tokens each of the two outputs has: all or none.
  int tokens_[2];
};

}  // namespace narrowgauge::device
