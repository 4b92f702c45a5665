#pragma once

#include <vector>

#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {

/// The arrangement of `TiledMatmul`'s consumers, which explain the terms.
struct TileShape {
  int tokens = 128;
  int groups = 1;
  int panels = 1;
  int slices = 1;
  bool token_rows = false;
  bool stacked = false;

  [[nodiscard]] int groups_across() const { return stacked ? 1 : groups; }
  [[nodiscard]] int group_tokens() const { return stacked ? tokens / groups : tokens; }
  [[nodiscard]] int channels() const { return groups_across() * panels * device::kPanelChannels; }
};

/// Hopper's TMA, `wgmma` and clusters, or only what sm_80 has.
enum class Instructions : std::uint8_t { hopper, portable };

struct TiledPlan {
  Instructions instructions = Instructions::hopper;
  TileShape tile;
  /// Thread blocks that share a tile's K.
  int cluster = 1;
  /// Thread blocks with tiles side by side, which each fetch a part of their tokens for all.
  int sharers = 1;
  int stages = 0;
  std::int64_t stage_bytes = 0;
  /// The ring, and the table of experts behind it.
  std::int64_t shared_bytes = 0;

  [[nodiscard]] bool is_split() const { return tile.slices * cluster > 1; }
};

/// Every way to run a problem.
[[nodiscard]] std::vector<TiledPlan> tiled_plans(const Matmul::Problem& problem,
                                                 const Hardware& hardware,
                                                 Instructions instructions);

/// The one of them that the cost model expects to be fastest.
[[nodiscard]] TiledPlan plan_tiled(const Matmul::Problem& problem, const Hardware& hardware,
                                   Instructions instructions);

/// Whether `wgmma`'s FP8 sums are moved into fp32 group by group, which takes a second set of them.
[[nodiscard]] bool promotes(const Matmul::Problem& problem);

[[nodiscard]] Program program_of(const Matmul::Problem& problem, const TiledPlan& plan);

void run_plan(const Matmul::Problem& problem, const TiledPlan& plan,
              const Matmul::Operands& operands, const Execution& execution);

}  // namespace narrowgauge::cuda
