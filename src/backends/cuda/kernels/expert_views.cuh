#pragma once

#include "matmul_params.h"

// One expert's part of a product, described as if it were a dense one. Without `kExperts`, these
// change nothing.
namespace narrowgauge::device {

/// An expert, and the end of its range of tokens.
struct Expert {
  int index;
  int end;
};

template <class Config>
__device__ inline WeightParams weight_of(const MatmulParams& params, int expert) {
  WeightParams weight = params.weight;
  if constexpr (Config::kExperts) {
    weight.tiles += expert * params.experts.weight_bytes;
  }
  return weight;
}

/// Tokens keep their numbers, and those past the expert's end are ignored like those past the last.
template <class Config>
__device__ inline EpilogueParams epilogue_of(const MatmulParams& params, Expert expert) {
  EpilogueParams epilogue = params.epilogue;
  if constexpr (Config::kExperts) {
    const i64 first_channel = i64{expert.index} * epilogue.channels;
    epilogue.channel_scales += expert.index * (params.experts.weight_bytes / i64{sizeof(float)});
    epilogue.weight_sums += Config::kTokenZeros ? first_channel : 0;
    epilogue.channel_offsets += Config::kChannelOffsets ? first_channel : 0;
    epilogue.bias += epilogue.bias != nullptr ? first_channel : 0;
    epilogue.tokens = expert.end;
  }
  return epilogue;
}

/// A token's row of the input and of its scales. Past the last token, it is that one's.
template <class Config>
__device__ inline int input_row(const EpilogueParams& params, int token) {
  const int existing = min(token, params.tokens - 1);
  return Config::kGathers ? params.gather[existing] : existing;
}

}  // namespace narrowgauge::device
