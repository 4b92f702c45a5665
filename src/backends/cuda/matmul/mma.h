#pragma once

#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {

/// A configuration of `MmaMatmul`, which explains the terms.
struct MmaPlan {
  int tokens = 1;
  int depth = 4;
};

[[nodiscard]] MmaPlan plan_mma(const Matmul::Problem& problem, const Hardware& hardware);
[[nodiscard]] std::int64_t shared_bytes(const Matmul::Problem& problem, const MmaPlan& plan);
[[nodiscard]] Program program_of(const Matmul::Problem& problem, const MmaPlan& plan);

void run_plan(const Matmul::Problem& problem, const MmaPlan& plan, const Matmul::Operands& operands,
              const Execution& execution);

}  // namespace narrowgauge::cuda
