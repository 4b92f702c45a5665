#pragma once

#include <cstdint>

#include "narrowgauge/parallel.h"

// Exchanges of a few numbers that are on the host, by way of the ranks' `device`. They wait for it.
namespace narrowgauge {

/// `[ranks, ...]`, on the host.
[[nodiscard]] Tensor gather_on_host(Collectives& ranks, const Tensor& own, Device device);

/// The number of the rank that is first in all groups.
[[nodiscard]] std::uint64_t first_ranks_number(const Parallel& parallel, std::uint64_t own,
                                               Device device);

}  // namespace narrowgauge
