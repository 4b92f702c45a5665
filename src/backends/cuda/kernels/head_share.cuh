#pragma once

#include "blocks.cuh"
#include "rotation.cuh"
#include "scaling.cuh"

namespace narrowgauge::device {

/// One thread's share of a token in the pass before attention: the same two channels of a few
/// heads, so that one angle serves them all. Heads and channels past the last read as zero.
template <class Config>
struct HeadShare {
  using Params = CacheAppendParams;
  static constexpr int kHeads = Params::kThreadHeads;
  using Values = Floats<2>[kHeads];

  __device__ HeadShare(const Params& params, int run)
      : params(params), thread(run * Config::kThreads + threadIdx.x) {}

  /// Calls `visit(index, side)` on the places of `Values`.
  template <class Visit>
  static __device__ void for_each(Visit visit) {
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      visit(index, 0);
      visit(index, 1);
    }
  }

  /// An element of the input, after any clipping.
  static __device__ float clipped(const Params& params, typename Config::Element element) {
    const float value = to_float(element);
    return Config::kClips ? at_most(at_least(value, -params.clip), params.clip) : value;
  }

  __device__ bool has_head(int index) const {
    return first_head + index < part.heads;
  }
  __device__ bool has_channel(int side) const {
    return channels[side] < part.size;
  }
  __device__ bool has(int index, int side) const {
    return has_head(index) && has_channel(side);
  }

  /// Among all channels of the part's heads.
  __device__ int column(int index, int side) const {
    return (first_head + index) * part.size + channels[side];
  }

  __device__ void load(Values& values) const {
    using T = typename Config::Element;
    const T* const row = part.source.template row<T>(token);
    for_each([&](int index, int side) {
      values[index][side] = clipped(params, load_if(has(index, side), row + column(index, side)));
    });
  }

  /// For each head, combines `term(index, side)` over all of its channels, starting from zero. The
  /// whole block must take part.
  template <class Combine, class Term>
  __device__ Floats<kHeads> over_channels(Combine combine, Term term) const {
    Floats<kHeads> own;
#pragma unroll
    for (int index = 0; index < kHeads; ++index) {
      own[index] =
          combine(has_channel(0) ? term(index, 0) : 0.0F, has_channel(1) ? term(index, 1) : 0.0F);
    }
    return reduce_teams<Config::kThreads, Config::kTeamWarps>(own, combine);
  }

  const Params& params;
  const int thread;
  const int token = blockIdx.x;
  const int team = thread / params.team_threads;
  /// Spare teams count as values.
  const int part_index = (team >= params.parts[Params::kKeys].first_team) +
                         (team >= params.parts[Params::kValues].first_team);
  const PartParams& part = params.parts[part_index];
  const int first_head = (team - part.first_team) * kHeads;
  const ChannelPair<Config> pair{params.rotation, thread % params.team_threads};
  const int channels[2] = {pair.channel(0), pair.channel(1)};
};

}  // namespace narrowgauge::device
