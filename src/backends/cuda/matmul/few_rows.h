#pragma once

#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {

/// A configuration of `FewRowsMatmul`, which explains the terms.
struct FewRowsPlan {
  int tokens = 1;
  int depth = 4;
  int team_warps = 16;
  /// Both follow from the above.
  device::FewRowsLayout layout = {};
  std::int64_t shared_bytes = 0;
};

/// Sets what follows from the plan's sizes.
void lay_out(const Matmul::Problem& problem, FewRowsPlan& plan);

[[nodiscard]] FewRowsPlan plan_few_rows(const Matmul::Problem& problem, const Hardware& hardware);
[[nodiscard]] Program program_of(const Matmul::Problem& problem, const FewRowsPlan& plan);

void run_plan(const Matmul::Problem& problem, const FewRowsPlan& plan,
              const Matmul::Operands& operands, const Execution& execution);

}  // namespace narrowgauge::cuda
