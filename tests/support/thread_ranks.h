#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "narrowgauge/parallel.h"

namespace narrowgauge::test {

using RankWork = std::function<void(const std::shared_ptr<Collectives>& group)>;

/// Runs `work` on a thread for each rank, with tensors on any device. If one throws, exchanges fail
/// on the others, and the first error is rethrown.
void run_on_ranks(std::int64_t ranks, const RankWork& work);

}  // namespace narrowgauge::test
