#pragma once

#include <cmath>
#include <cstdint>

#include "ops/sampling.h"

namespace narrowgauge {

/// The random numbers that `Sampling` defines for one row, for the back ends that run on the host.
class SamplingNoise {
 public:
  SamplingNoise(const Sampling::Operands& operands, std::int64_t row)
      : key_(mix(mix(operands.seed) + operands.draw + row)) {}

  [[nodiscard]] double uniform(std::int64_t token) const {
    return (static_cast<double>(mix(key_ + token) >> 41) + 0.5) / 0x1p23;
  }

  [[nodiscard]] double gumbel(std::int64_t token) const {
    return -std::log(-std::log(uniform(token)));
  }

 private:
  /// One step of SplitMix64.
  static std::uint64_t mix(std::uint64_t state) {
    state += 0x9E3779B97F4A7C15;
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB;
    return state ^ (state >> 31);
  }

  std::uint64_t key_;
};

}  // namespace narrowgauge
