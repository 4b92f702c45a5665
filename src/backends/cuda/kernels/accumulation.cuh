#pragma once

#include "stages.cuh"
#include "strip.cuh"
#include "wgmma.cuh"

// The two ways in which the products of `WgmmaLoop` reach a tile's sums. `target` gives the
// registers for a batch of products, and `finish` is called once all have ended.
namespace narrowgauge::device {

/// Where a batch of products starts: in which of a job's blocks, which of a warp group's
/// products and which step.
struct Place {
  int block;
  int product;
  int step;
};

/// The tensor cores add to the sums themselves, and group scales go in with the weights.
template <class Config>
class RunningSums {
  using Format = WeightFormat<Config>;
  using Team = Consumers<Config>;

 public:
  /// The most that one batch may have.
  static constexpr int kSteps = Format::kSteps;
  static constexpr int kGain = Config::kGain;

  __device__ RunningSums(typename Team::Sums& sums, Team /*team*/) : sums_(sums) {
    // The assembler would take the last tile's sums to be needed still, and scale a copy of them.
    if constexpr (Strip<Format>::kScaledUnit != 1) {
      clear(sums);
    }
  }

  static __device__ bool continues(Place place) { return place.block + place.step > 0; }

  __device__ typename Team::ProductSums& target(Place place) { return sums_[place.product]; }

  __device__ void take_scales(const Strip<Format>& /*strip*/, Stage<Config> /*stage*/,
                              Place /*place*/) {}

  __device__ void finish() {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      pin(sums_[panel]);
    }
    if constexpr (Strip<Format>::kScaledUnit != 1) {
      multiply_by(sums_, Strip<Format>::kScaledUnit);
    }
  }

 private:
  typename Team::Sums& sums_;
};

/// The scales of a group's sums, with channels as rows.
template <class Config>
class ChannelRowScales {
  using Format = WeightFormat<Config>;

  static constexpr int kOwnTokens = ChannelRows<Config>::kOwnTokens;

 public:
  __device__ void load(const Strip<Format>& strip, Stage<Config> stage, Place place,
                       Consumers<Config> /*team*/) {
    channels_ = {strip.scale(place.step, 0) * Strip<Format>::kUnit,
                 strip.scale(place.step, 1) * Strip<Format>::kUnit};
    if (place.product == 0 && place.step == 0) {
#pragma unroll
      for (int own = 0; own < kOwnTokens; ++own) {
        tokens_[own] = stage.token_scale(own_token(own));
      }
    }
  }

  __device__ float of_sum(int i) const {
    const float channel = Format::kHasScales ? channels_[i % 4 / 2] : Strip<Format>::kUnit;
    return Format::kTokenGroups ? channel * tokens_[i / 4 * 2 + i % 2] : channel;
  }

 private:
  Vector<f32, 2> channels_ = {};
  f32 tokens_[kOwnTokens] = {};
};

/// The same with tokens as rows, which is why that way round exists: a thread reads two tokens'
/// scales, not a quarter of them all, for which shared memory has no bandwidth to spare. The
/// group's channels must have only two scales between them: the even ones' and the odd ones'.
template <class Config>
class TokenRowScales {
 public:
  __device__ void load(const Strip<WeightFormat<Config>>& strip, Stage<Config> stage, Place place,
                       Consumers<Config> team) {
    const int first_row =
        team.first_token + place.product * kProductRows + team.warp * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float token = stage.token_scale(first_row + i / 2 * 8);
      scales_[i] = strip.scale(0, i % 2) * token;
    }
  }

  __device__ float of_sum(int i) const {
    return scales_[i / 2 % 2 * 2 + i / 4 % 2];
  }

 private:
  /// By token, and then by the channel's parity.
  Vector<f32, 4> scales_ = {};
};

/// FP8 products keep only about 13 bits of a sum, so each group's is moved into true fp32, and
/// takes its scales on the way. While one warp group adds, another has the tensor cores.
template <class Config>
class Promotion {
  using Format = WeightFormat<Config>;
  using Team = Consumers<Config>;
  using ProductSums = typename Team::ProductSums;

  static constexpr int kProducts = Team::Layout::kProducts;

 public:
  static constexpr int kSteps = Format::kGroupSteps;
  static constexpr int kGain = 0;

  __device__ Promotion(typename Team::Sums& sums, Team team) : sums_(sums), team_(team) {
    clear(sums);
  }

  static __device__ bool continues(Place place) { return place.step % kSteps != 0; }

  /// A group starts by promoting the one before it, which at first is all zeros.
  __device__ ProductSums& target(Place place) {
    if (!continues(place)) {
      wgmma_wait<0>();
      promote_to(place.step > 0 ? place.product : (place.product + kProducts - 1) % kProducts);
    }
    return group_sums_;
  }

  /// Reads a group's scales while its products run.
  __device__ void take_scales(const Strip<Format>& strip, Stage<Config> stage, Place place) {
    scales_.load(strip, stage, place, team_);
  }

  __device__ void finish() { promote_to(kProducts - 1); }

 private:
  __device__ void promote_to(int product) {
    pin(group_sums_);
#pragma unroll
    for (int i = 0; i < sizeof(ProductSums) / sizeof(f32); ++i) {
      sums_[product][i] += group_sums_[i] * scales_.of_sum(i);
    }
    pin(group_sums_);
  }

  typename Team::Sums& sums_;
  Team team_;
  ProductSums group_sums_ = {};
  Select<Config::kTokenRows != 0, TokenRowScales<Config>, ChannelRowScales<Config>> scales_;
};

}  // namespace narrowgauge::device
