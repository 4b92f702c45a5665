#pragma once

#include <vector>

#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {

/// The arrangement of `WgmmaMatmul`'s consumers, which explain the terms.
struct WgmmaTile {
  int tokens = 128;
  int groups = 1;
  int panels = 1;
  int slices = 1;

  [[nodiscard]] int channels() const { return groups * panels * device::kPanelChannels; }
};

struct WgmmaPlan {
  WgmmaTile tile;
  /// Thread blocks that share a tile's K.
  int cluster = 1;
  int stages = 0;
  std::int64_t stage_bytes = 0;

  [[nodiscard]] bool is_split() const { return tile.slices * cluster > 1; }
};

/// Every way to run a problem.
[[nodiscard]] std::vector<WgmmaPlan> wgmma_plans(const Matmul::Problem& problem,
                                                 const Hardware& hardware);

/// The one of them that the cost model expects to be fastest.
[[nodiscard]] WgmmaPlan plan_wgmma(const Matmul::Problem& problem, const Hardware& hardware);

[[nodiscard]] Program program_of(const Matmul::Problem& problem, const WgmmaPlan& plan);

void run_plan(const Matmul::Problem& problem, const WgmmaPlan& plan,
              const Matmul::Operands& operands, const Execution& execution);

}  // namespace narrowgauge::cuda
