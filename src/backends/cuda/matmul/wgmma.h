#pragma once

#include <vector>

#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {

/// The compile-time shape of `WgmmaMatmul`, which explains the terms.
struct WgmmaTile {
  int tokens = 128;
  int groups = 2;
  /// Per warp group.
  int panels = 1;
  int cluster = 1;
  /// As in `MmaPlan`.
  int blocks_per_sm = 1;
  int own_blocks_per_sm = 1;

  [[nodiscard]] int channels() const { return groups * panels * device::kPanelChannels; }
};

struct WgmmaPlan {
  WgmmaTile tile;
  int stages = 0;
  int workers = 0;
  device::TileSchedule schedule = {};
};

/// The ways to run a problem on one tile shape; none if the tile does not suit it.
[[nodiscard]] std::vector<WgmmaPlan> wgmma_plans(const Matmul::Problem& problem,
                                                 const WgmmaTile& tile, const Hardware& hardware);

/// The plan that the cost model expects to be fastest.
[[nodiscard]] WgmmaPlan plan_wgmma(const Matmul::Problem& problem, const Hardware& hardware);

[[nodiscard]] std::int64_t stage_bytes(const Matmul::Problem& problem, const WgmmaTile& tile);
[[nodiscard]] std::int64_t partial_sum_bytes(const WgmmaPlan& plan);
[[nodiscard]] Program program_of(const Matmul::Problem& problem, const WgmmaPlan& plan);

void run_plan(const Matmul::Problem& problem, const WgmmaPlan& plan,
              const Matmul::Operands& operands, const Execution& execution);

}  // namespace narrowgauge::cuda
