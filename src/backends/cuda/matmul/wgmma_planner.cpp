#include <algorithm>

#include "backends/cuda/matmul/wgmma.h"

namespace narrowgauge::cuda {

std::vector<WgmmaPlan> wgmma_plans(const Matmul::Problem& problem, const Hardware& hardware) {
  const PackedGeometry geometry(problem.weight);
  const auto rows = problem.rows.count;
  const bool fp8 = problem.operand() == DType::e4m3;
  std::vector<WgmmaTile> tiles;
  for (int t : {16, 32, 48, 64}) {
    tiles.insert(tiles.end(), {{t, 1, 1, 1},
                               {t, 1, 1, 2},
                               {t, 1, 1, 4},
                               {t, 2, 1, 1},
                               {t, 2, 1, 2},
                               {t, 3, 1, 1},
                               {t, 4, 1, 1}});
  }
  for (int t : {96, 128}) {
    tiles.insert(tiles.end(), {{t, 1, 1, 1}, {t, 1, 1, 2}, {t, 2, 1, 1}, {t, 2, 2, 1}});
    if (!fp8 || t == 96)
      tiles.push_back({t, 3, 1, 1});
  }
  tiles.insert(tiles.end(), {{192, 1, 1, 1}, {192, 2, 1, 1}});
  if (!fp8)
    tiles.insert(tiles.end(), {{256, 1, 1, 1}, {256, 2, 1, 1}});
  std::vector<WgmmaPlan> plans;
  for (const WgmmaTile& tile : tiles) {
    const auto token_tiles = ceil_div(rows, tile.tokens);
    const auto count = token_tiles * ceil_div(problem.weight.n, tile.channels());
    if (tile.tokens >= 2 * rows && tile.tokens > 16)
      continue;
    if (token_tiles > 4 && tile.tokens < 128 && count > 4 * hardware.processors)
      continue;
    const std::int64_t bytes =
        bytes_of(problem.operand(), std::int64_t{tile.tokens} * geometry.tile.columns()) +
        std::int64_t{tile.groups} * tile.panels * geometry.tile.bytes() + 16;
    const int stages = std::min<std::int64_t>(hardware.shared_memory_bytes / bytes, 16) /
                       tile.slices * tile.slices;
    if (stages < std::max(3, 2 * tile.slices))
      continue;
    for (int cluster : {1, 2, 3, 4}) {
      const WgmmaPlan plan = {tile, cluster, stages, bytes};
      if (plan.is_split() &&
          (count * cluster > hardware.processors * (cluster == 1 ? 2 : 1) ||
           geometry.blocks < cluster * tile.slices || tile.tokens > 128 || tile.panels > 1))
        continue;
      plans.push_back(plan);
    }
  }
  return plans;
}

WgmmaPlan plan_wgmma(const Matmul::Problem& problem, const Hardware& hardware) {
  return wgmma_plans(problem, hardware).back();
}

}  // namespace narrowgauge::cuda
