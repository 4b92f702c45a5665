#pragma once

#include <span>
#include <string>

#include "narrowgauge/weight_preparation.h"

namespace narrowgauge {

/// Like `join`, but row j of `gate` becomes row 2j, and row j of `up` row 2j + 1.
[[nodiscard]] QuantizedWeight interleave(const QuantizedWeight& gate, const QuantizedWeight& up);

/// Why `join` and `interleave` would refuse these weights; empty if one product can serve them all.
[[nodiscard]] std::string why_kept_apart(std::span<const QuantizedWeight> parts);

}  // namespace narrowgauge
