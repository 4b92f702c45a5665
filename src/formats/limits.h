#pragma once

#include <cstdint>

namespace narrowgauge {

/// Kernels count rows and columns in 32 bits, after rounding up to their tiles.
constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;

}  // namespace narrowgauge
