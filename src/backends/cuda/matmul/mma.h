#pragma once

#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {

/// A configuration of `MmaMatmul`, which explains the terms.
struct MmaPlan {
  int tokens = 1;
  int warps = 16;
  int depth = 4;
  /// How many blocks the registers must leave room for on a multiprocessor, and how many are this
  /// launch's. The rest is for the next launch to start reading its weights.
  int blocks_per_sm = 2;
  int own_blocks_per_sm = 1;
};

[[nodiscard]] MmaPlan plan_mma(const Matmul::Problem& problem, const Hardware& hardware);
[[nodiscard]] std::int64_t shared_bytes(const Matmul::Problem& problem, const MmaPlan& plan);
[[nodiscard]] Program program_of(const Matmul::Problem& problem, const MmaPlan& plan);

void run_plan(const Matmul::Problem& problem, const MmaPlan& plan, const Matmul::Operands& operands,
              const Execution& execution);

}  // namespace narrowgauge::cuda
