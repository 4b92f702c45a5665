#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "backends/cuda/kernels/prologue_params.h"
#include "ops/program.h"
#include "ops/scaling.h"

// What every kernel that quantizes or dequantizes needs from the host.
namespace narrowgauge::cuda {

[[nodiscard]] inline Program::Constant flag(std::string_view name, bool is_set) {
  return {name, is_set ? 1 : 0};
}

[[nodiscard]] inline Program::Constant type_or_absent(std::string_view name,
                                                      std::optional<DType> type) {
  return type ? Program::Constant{name, *type} : Program::Constant{name, "Absent"};
}

/// `Element`, `ElementScale`, `Scaling`, `kZeroPoint` and `kOuterScale`.
[[nodiscard]] std::vector<Program::Constant> scaling_constants(
    const std::optional<Quantization>& quantization, Scaling scaling);

/// `kScaleTileRows`.
[[nodiscard]] Program::Constant layout_constant(ScaleLayout layout);

[[nodiscard]] device::ScalingParams scaling_params(const Quantization& quantization,
                                                   const Given& given, bool powers_of_two);

}  // namespace narrowgauge::cuda
