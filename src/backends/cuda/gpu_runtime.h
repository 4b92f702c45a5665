#pragma once

#include "ops/runtime.h"

namespace narrowgauge::cuda {

[[nodiscard]] Runtime& gpu_runtime(int index);

/// What `Runtime::read` launches.
[[nodiscard]] Program read_program();

}  // namespace narrowgauge::cuda
