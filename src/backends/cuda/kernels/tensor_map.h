#pragma once

#include "integers.h"

namespace narrowgauge::device {

/// The span of the tensor cores' shared-memory swizzle.
constexpr int kLineBytes = 128;

/// How Hopper's copy engine sees a matrix. The driver fills it in.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace narrowgauge::device
