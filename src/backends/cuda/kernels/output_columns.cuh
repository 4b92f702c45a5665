#pragma once

#include "matmul_params.h"
#include "memory.cuh"

namespace narrowgauge::device {

/// The outputs of an even channel and the next. With gating, there is only the first.
using OutputPair = Vector<f32, 2>;

__device__ inline OutputPair sum_of(OutputPair a, OutputPair b) {
  return {a[0] + b[0], a[1] + b[1]};
}

struct OutputPlace {
  int token;
  /// Even. If it is a constant, a token's pairs share one address.
  int channel_offset = 0;
};

/// A product's output and residual, from an even channel on. Channels and tokens past the end are
/// ignored. `kJoined` is optional, and allowed where `are_joined`.
template <class Config>
class OutputColumns {
 public:
  /// Raw sums travel through the same steps as the bits of an fp32 output.
  static constexpr bool kRaw = kSame<typename Config::Output, i32>;

  __device__ OutputColumns(const EpilogueParams& params, int channel)
      : params_(params), column_(column_of(channel)), channels_left_(params.channels - channel) {}

  /// Whether so many channels exist, and each pair of them can move as one word.
  __device__ bool are_joined(int channels) const {
    return (Config::kGated || params_.aligned_pairs) && channels <= channels_left_;
  }

  __device__ bool has_residual() const { return !kRaw && params_.residual != nullptr; }

  template <bool kJoined = false>
  __device__ OutputPair load_residual(OutputPlace place) const {
    const Output* source = address_in(params_.residual, params_.residual_row_bytes, place);
    if constexpr (Config::kGated) {
      return {to_float(load_if(exists<kJoined>(place, 0), source)), 0.0F};
    } else if constexpr (kJoined) {
      const Word word = load_if(exists<true>(place, 0), reinterpret_cast<const Word*>(source));
      const auto pair = bit_cast<Vector<Output, 2>>(word);
      return {to_float(pair[0]), to_float(pair[1])};
    } else {
      return {to_float(load_if(exists<false>(place, 0), source)),
              to_float(load_if(exists<false>(place, 1), source + 1))};
    }
  }

  template <bool kJoined = false>
  __device__ void store(OutputPlace place, OutputPair values) const {
    Output* destination = address_in(params_.output, params_.output_row_bytes, place);
    if constexpr (Config::kGated) {
      store_if(exists<kJoined>(place, 0), destination, from_float<Output>(values[0]));
    } else if constexpr (kJoined) {
      store_if(exists<true>(place, 0), reinterpret_cast<Word*>(destination), join(values));
    } else {
      store_if(exists<false>(place, 0), destination, from_float<Output>(values[0]));
      store_if(exists<false>(place, 1), destination + 1, from_float<Output>(values[1]));
    }
  }

 private:
  using Output = Select<kRaw, f32, typename Config::Output>;
  using Word = Bits<Vector<Output, 2>>;

  static __device__ int column_of(int channel) { return Config::kGated ? channel / 2 : channel; }

  static __device__ Word join(OutputPair values) {
    if constexpr (kSame<Output, f32>) {
      return bit_cast<Word>(values);
    } else {
      return pack_pair<Output>(values[0], values[1]);
    }
  }

  template <bool kJoined>
  __device__ bool exists(OutputPlace place, int i) const {
    return place.token < params_.tokens && (kJoined || place.channel_offset + i < channels_left_);
  }

  __device__ Output* address_in(const u8* matrix, i64 row_bytes, OutputPlace place) const {
    u8* column = const_cast<u8*>(matrix) + column_ * sizeof(Output);
    u8* first = column + static_cast<u32>(place.token) * row_bytes;
    return reinterpret_cast<Output*>(first) + column_of(place.channel_offset);
  }

  const EpilogueParams& params_;
  int column_;
  int channels_left_;
};

}  // namespace narrowgauge::device
