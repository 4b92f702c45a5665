#pragma once

#include <span>
#include <string>

#include "narrowgauge/weight_preparation.h"

namespace narrowgauge {

/// Why `join` and `interleave` would refuse these weights; empty if one product can serve them all.
[[nodiscard]] std::string why_kept_apart(std::span<const QuantizedWeight> parts);

}  // namespace narrowgauge
