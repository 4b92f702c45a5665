#pragma once

#include <span>

#include "narrowgauge/quantized_weight.h"

// Merging weights that read the same input, so that one product serves them all. The parts must
// agree in scheme, element type and K.
namespace narrowgauge {

/// One after another along N, as for q, k and v.
[[nodiscard]] QuantizedWeight join(std::span<const QuantizedWeight> parts);

/// Row j of `gate` becomes row 2j and row j of `up` row 2j + 1, as a gated epilogue expects.
[[nodiscard]] QuantizedWeight interleave(const QuantizedWeight& gate, const QuantizedWeight& up);

}  // namespace narrowgauge
