#include <algorithm>

#include "backends/cuda/matmul/wgmma.h"

namespace narrowgauge::cuda {

std::vector<WgmmaPlan> wgmma_plans(const Matmul::Problem& problem, const WgmmaTile& tile,
                                   const Hardware& hardware) {
  const std::int64_t blocks = PackedGeometry(problem.weight).blocks;
  const std::int64_t stages = std::min<std::int64_t>(
      shared_budget(hardware, tile.blocks_per_sm) / stage_bytes(problem, tile), 16);
  if (stages < 3) {
    return {};
  }
  const std::int64_t channel_tiles = ceil_div(problem.weight.n, tile.channels());
  const std::int64_t worker_tokens = std::int64_t{tile.tokens} * tile.cluster;
  const std::int64_t token_tiles = ceil_div(problem.rows.count, worker_tokens);
  const std::int64_t tiles = channel_tiles * token_tiles;
  const std::int64_t slots = hardware.processors * tile.own_blocks_per_sm / tile.cluster;

  const WgmmaPlan whole = {
      .tile = tile,
      .stages = static_cast<int>(stages),
      .workers = static_cast<int>(std::min(tiles, slots)),
      .schedule = {.channel_tiles = static_cast<int>(channel_tiles),
                   .token_tiles = static_cast<int>(token_tiles),
                   .band = static_cast<int>(std::min(token_tiles, 2048 / worker_tokens)),
                   .split_tiles = 0,
                   .share = 1},
  };
  std::vector<WgmmaPlan> plans = {whole};

  const std::int64_t left_over = tiles % slots;
  const auto add_split = [&](std::int64_t share) {
    if (share < blocks && share != plans.back().schedule.share) {
      WgmmaPlan& plan = plans.emplace_back(whole);
      plan.workers = static_cast<int>(tiles > slots ? slots : ceil_div(left_over * blocks, share));
      plan.schedule.split_tiles = static_cast<int>(left_over);
      plan.schedule.share = static_cast<int>(share);
    }
  };
  if (left_over > 0) {
    add_split(ceil_div(left_over * blocks, slots));
    add_split(ceil_div(blocks, slots / left_over));
  }
  return plans;
}

WgmmaPlan plan_wgmma(const Matmul::Problem& problem, const Hardware& hardware) {
  const int tokens = problem.rows.count <= 16 ? 16 : problem.rows.count <= 64 ? 64 : 128;
  const std::vector<WgmmaPlan> plans = wgmma_plans(problem, {.tokens = tokens}, hardware);
  return tokens < 128 ? plans.back() : plans.front();
}

}  // namespace narrowgauge::cuda
