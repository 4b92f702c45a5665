#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/matmul/wgmma.h"

// Which tile a problem gets. The constants, in clock cycles, are fitted to `tune_matmul` on an
// H100.
namespace narrowgauge::cuda {
namespace {

constexpr std::array<WgmmaTile, 21> kTiles = {{
    {.tokens = 16, .slices = 2},
    {.tokens = 16, .groups = 2},
    {.tokens = 16, .groups = 4},
    {.tokens = 32, .slices = 2},
    {.tokens = 32, .groups = 2},
    {.tokens = 32, .groups = 4},
    {.tokens = 48, .slices = 2},
    {.tokens = 48, .groups = 2},
    {.tokens = 48, .groups = 4},
    {.tokens = 64, .slices = 2},
    {.tokens = 64, .groups = 2},
    {.tokens = 64, .groups = 4},
    {.tokens = 96, .slices = 2},
    {.tokens = 96, .groups = 2},
    {.tokens = 96, .groups = 3},
    {.tokens = 128, .slices = 2},
    {.tokens = 128, .groups = 2},
    {.tokens = 128, .groups = 3},
    {.tokens = 128, .groups = 2, .panels = 2},
    {.tokens = 192, .groups = 2},
    {.tokens = 256, .groups = 2},
}};

constexpr int kMaxStages = 16;
constexpr int kMaxCluster = 4;

/// The larger of several costs that overlap, plus a little where they are close.
double overlapped(std::initializer_list<double> costs) {
  double sum = 0;
  for (const double cost : costs) {
    sum += cost * cost * cost * cost;
  }
  return std::sqrt(std::sqrt(sum));
}

class Planner {
 public:
  Planner(const Matmul::Problem& problem, const Hardware& hardware)
      : problem_(problem), hardware_(hardware), geometry_(problem.weight) {}

  [[nodiscard]] std::vector<WgmmaPlan> plans() const {
    std::vector<WgmmaPlan> plans;
    for (const WgmmaTile& tile : kTiles) {
      if (!suits_rows(tile) || !fits_registers(tile)) {
        continue;
      }
      const std::int64_t bytes = stage_bytes(tile);
      const auto room = std::min<std::int64_t>(hardware_.shared_memory_bytes / bytes, kMaxStages);
      const int stages = static_cast<int>(room) / tile.slices * tile.slices;
      for (int cluster = 1; cluster <= kMaxCluster; ++cluster) {
        const WgmmaPlan plan = {tile, cluster, stages, bytes};
        if (stages > 2 && (!plan.is_split() || can_split(plan))) {
          plans.push_back(plan);
        }
      }
    }
    return plans;
  }

  [[nodiscard]] double cycles(const WgmmaPlan& plan) const {
    constexpr double kMemoryBytesPerCycle = 12.8;  // to each multiprocessor
    const double memory = static_cast<double>(geometry_.channel_scales_offset()) /
                          hardware_.processors / kMemoryBytesPerCycle;
    const auto waves =
        static_cast<double>(ceil_div(tile_count(plan.tile) * plan.cluster, hardware_.processors));
    const auto blocks = static_cast<double>(ceil_div(geometry_.blocks, plan.cluster));
    return overlapped({memory, waves * blocks * block_cycles(plan)}) + waves * finish_cycles(plan);
  }

 private:
  /// A narrow tile is for a problem that it covers in one go.
  [[nodiscard]] bool suits_rows(const WgmmaTile& tile) const {
    const std::int64_t rows = round_up(problem_.rows.count, 16);
    return rows <= 64 ? tile.tokens == rows : tile.tokens >= 64 && tile.tokens < 2 * rows;
  }

  [[nodiscard]] bool fits_registers(const WgmmaTile& tile) const {
    // By the number of consumer groups, and after what the main loop needs.
    constexpr std::array kRoomForSums = {0, 192, 192, 96, 64};
    const int promoted_panels = problem_.operand() == DType::e4m3 ? 1 : 0;
    const int sums = (tile.panels + promoted_panels) * tile.tokens / 2;
    return sums <= kRoomForSums.at(static_cast<std::size_t>(tile.groups) * tile.slices);
  }

  [[nodiscard]] bool can_split(const WgmmaPlan& plan) const {
    // A cluster lies within one group of multiprocessors, and those are not all of one size.
    const std::int64_t processors = hardware_.processors * (plan.cluster > 2 ? 85 : 100) / 100;
    const bool parts_fit_ring = plan.tile.tokens <= 128 && plan.tile.panels == 1;
    return parts_fit_ring && tile_count(plan.tile) * plan.cluster <= processors &&
           std::int64_t{plan.cluster} * plan.tile.slices <= geometry_.blocks;
  }

  [[nodiscard]] std::int64_t tile_count(const WgmmaTile& tile) const {
    return ceil_div(problem_.rows.count, tile.tokens) *
           ceil_div(problem_.weight.n, tile.channels());
  }

  [[nodiscard]] std::int64_t row_bytes() const {
    return bytes_of(problem_.operand(), geometry_.tile.columns());
  }

  [[nodiscard]] std::int64_t stage_bytes(const WgmmaTile& tile) const {
    constexpr int kBarrierBytes = 16;
    return tile.tokens * row_bytes() +
           std::int64_t{tile.groups} * tile.panels * geometry_.tile.bytes() + kBarrierBytes;
  }

  /// One block along K is bound by what the groups issue together, by the latency of one group's
  /// instructions, or by the copies from L2.
  [[nodiscard]] double block_cycles(const WgmmaPlan& plan) const {
    constexpr double kStepLatency = 72;
    constexpr double kCopyBytesPerCycle = 83;
    const WgmmaTile& tile = plan.tile;
    const double steps = static_cast<double>(row_bytes()) / 32 * tile.panels;
    const double step_issue =
        geometry_.tile.decoded ? 0.345 * tile.tokens + 23 : 0.43 * tile.tokens;
    return overlapped({steps * tile.groups * step_issue, steps * kStepLatency / tile.slices,
                       static_cast<double>(plan.stage_bytes) / kCopyBytesPerCycle});
  }

  static double finish_cycles(const WgmmaPlan& plan) {
    constexpr double kClusterExchange = 2200;
    const WgmmaTile& tile = plan.tile;
    const double panel_rows = static_cast<double>(tile.tokens) * tile.groups * tile.panels;
    if (!plan.is_split()) {
      return 4.5 * panel_rows;
    }
    return 13 * panel_rows * tile.slices + (plan.cluster > 1 ? kClusterExchange : 0);
  }

  const Matmul::Problem& problem_;
  const Hardware& hardware_;
  PackedGeometry geometry_;
};

}  // namespace

std::vector<WgmmaPlan> wgmma_plans(const Matmul::Problem& problem, const Hardware& hardware) {
  return Planner(problem, hardware).plans();
}

WgmmaPlan plan_wgmma(const Matmul::Problem& problem, const Hardware& hardware) {
  const Planner planner(problem, hardware);
  const auto cycles = [&](const WgmmaPlan& plan) { return planner.cycles(plan); };
  return std::ranges::min(planner.plans(), {}, cycles);
}

}  // namespace narrowgauge::cuda
