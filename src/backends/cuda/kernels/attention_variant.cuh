#pragma once

#include "attention_params.h"

// The hooks by which the attention kernels become a variant; see `Score` and `Mask` on the host. A
// configuration names the options that are on, and those that are off leave no instruction behind.
namespace narrowgauge::device {

template <class Config>
struct ScoreHook {
  /// What `params.exponent_scale` then turns into the softmax's exponent.
  static __device__ float of(const ScoreParams& params, float dot_product) {
    if constexpr (Config::kCapsScores) {
      // `tanh.approx` would be off by 2^-11 of the cap, which is 2% of a weight at a cap of 50.
      return tanhf(dot_product * params.cap_scale);
    } else {
      return dot_product;
    }
  }
};

template <class Config>
struct MaskHook {
  /// The first key that the token with this index sees. The last is the token itself.
  static __device__ int first_key(const MaskParams& params, int index) {
    return Config::kWindowed ? max(0, index + 1 - params.window) : 0;
  }

  /// `key < first`, where `first` comes from `first_key`.
  static __device__ bool precedes(int key, int first) { return Config::kWindowed && key < first; }
};

}  // namespace narrowgauge::device
