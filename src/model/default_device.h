#pragma once

#include <tuple>

#include "layers/context_impl.h"
#include "narrowgauge/error.h"

namespace narrowgauge {

/// For work that holds one block at a time, and so need not ask whether the model fits.
[[nodiscard]] inline Device first_gpu_or_cpu() {
  try {
    std::ignore = runtime_of(Device::cuda());
    return Device::cuda();
  } catch (const DeviceError&) {
    return Device::cpu();
  }
}

}  // namespace narrowgauge
