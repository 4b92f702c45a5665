#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "ops/kernel.h"

// Sharing each piece of work between several blocks, when there are too few pieces to fill the GPU.
// The blocks of piece i meet at counter i.
namespace narrowgauge::cuda {

/// Blocks per piece: enough to give every multiprocessor one, but at most `useful`.
[[nodiscard]] inline std::int64_t splits_to_fill(const Hardware& hardware, std::int64_t pieces,
                                                 std::int64_t useful) {
  return std::max<std::int64_t>(1, std::min(ceil_div(hardware.processors, pieces), useful));
}

/// No launch that splits has more blocks, so scratch for this many serves every problem.
[[nodiscard]] inline std::int64_t max_split_blocks(const Hardware& hardware) {
  return std::int64_t{2} * hardware.processors;
}

}  // namespace narrowgauge::cuda
