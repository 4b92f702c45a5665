#pragma once

#include "cache_append_params.h"
#include "packed.cuh"

// Rotary position embedding; see `Rotation` on the host.
namespace narrowgauge::device {

struct Turn {
  float cosine = 1;
  float sine = 0;

  /// Whole turns are taken off in double precision. That is as accurate at large angles as
  /// `sincosf`, whose own reduction needs local memory.
  static __device__ Turn by(float radians, float amplitude) {
    constexpr double kTurnsPerRadian = 0.15915494309189533577;
    const double turns = radians * kTurnsPerRadian;
    Turn turn;
    sincospif(2 * static_cast<float>(turns - rint(turns)), &turn.sine, &turn.cosine);
    return {turn.cosine * amplitude, turn.sine * amplitude};
  }

  __device__ Floats<2> apply(Floats<2> pair) const {
    return {pair[0] * cosine - pair[1] * sine, pair[1] * cosine + pair[0] * sine};
  }
};

/// Two channels of a head. The pairs that turn are numbered first, and the other channels then pair
/// up in their order, on past the head's end.
template <class Config>
class ChannelPair {
 public:
  __device__ ChannelPair(const RotationParams& params, int number)
      : params_(params), number_(number) {}

  __device__ bool is_first() const { return number_ == 0; }
  __device__ bool turns() const { return number_ < params_.pairs; }

  /// `side` is 0 or 1.
  __device__ int channel(int side) const {
    const int passed = Config::kPairsHalves ? 0 : number_ / params_.distance * params_.distance;
    const int turning = params_.first_channel + passed + number_ + side * params_.distance;
    const int resting = 2 * (number_ - params_.pairs) + side;
    return turns() ? turning : resting + (resting < params_.first_channel ? 0 : 2 * params_.pairs);
  }

  /// Of a pair that turns.
  __device__ float angle(int token, int sequence) const {
    const int axis = Config::kSeveralAxes ? params_.pair_axes[number_] : 0;
    return params_.positions[i64{axis} * params_.tokens + token] * frequency(sequence);
  }

 private:
  __device__ float frequency(int sequence) const {
    if constexpr (Config::kExtendsRotation) {
      const double excess = params_.lengths[sequence] - params_.original_length;
      if (excess > 0) {
        const float frequency = params_.frequencies[params_.pairs + number_];
        if (params_.growth == 0) {
          return frequency;
        }
        const double stretch = 1 + params_.growth * (excess / params_.original_length);
        const double share = static_cast<double>(number_) / max(params_.pairs - 1, 1);
        return static_cast<float>(frequency * exp2(-share * log2(stretch)));
      }
    }
    return params_.frequencies[number_];
  }

  const RotationParams& params_;
  int number_;
};

}  // namespace narrowgauge::device
