#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "narrowgauge/context.h"

namespace narrowgauge {

/// H = L D Lᵀ in place, for a dense fp32 H on the context's device, of which the upper triangle is
/// read. L is left below the diagonal. Returns D, which is positive if H is positive definite.
[[nodiscard]] std::vector<float> factorise(Context& context, const Tensor& matrix);

/// Where a recursion halves two or more indices, so that nearly all its products are whole tiles.
[[nodiscard]] constexpr std::int64_t split_of(std::int64_t begin, std::int64_t end) {
  return begin + static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(end - begin - 1));
}

}  // namespace narrowgauge
