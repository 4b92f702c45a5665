#pragma once

#include <cstdint>
#include <vector>

#include "narrowgauge/rope.h"
#include "ops/rotation.h"

// From a `Rope` to what kernels take. All but `validate` need a sound one.
namespace narrowgauge {

void validate(const Rope& rope);

[[nodiscard]] Rotation rotation_of(const Rope& rope);

/// The table of `Rotation::frequency`, in radians per position, rounded to fp32 where transformers
/// rounds them.
[[nodiscard]] std::vector<float> frequencies_of(const Rope& rope);

/// For each pair, the axis whose position turns it.
[[nodiscard]] std::vector<std::int32_t> pair_axes_of(const Rope& rope);

}  // namespace narrowgauge
