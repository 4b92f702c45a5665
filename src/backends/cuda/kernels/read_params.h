#pragma once

#include "integers.h"

namespace narrowgauge::device {

struct ReadParams {
  static constexpr int kLoadBytes = 16;
  static constexpr int kLoadsPerBlock = 2048;

  const void* memory;
  i64 loads;
  /// A word that holds zero.
  u32* zero;
};

}  // namespace narrowgauge::device
