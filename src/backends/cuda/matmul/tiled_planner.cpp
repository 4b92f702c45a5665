#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/kernels/stage_shape.h"
#include "backends/cuda/matmul/row_spread.h"
#include "backends/cuda/matmul/tiled.h"

// Which tile a problem gets. The constants, in clock cycles, are fitted to `tune_matmul` on an
// H100.
namespace narrowgauge::cuda {
namespace {

constexpr auto kHopperTiles = std::to_array<TileShape>({
    {.tokens = 16, .slices = 2},
    {.tokens = 16, .groups = 2},
    {.tokens = 16, .groups = 3},
    {.tokens = 16, .groups = 4},
    {.tokens = 32, .slices = 2},
    {.tokens = 32, .groups = 2},
    {.tokens = 32, .groups = 3},
    {.tokens = 32, .groups = 4},
    {.tokens = 48, .slices = 2},
    {.tokens = 48, .groups = 2},
    {.tokens = 48, .groups = 3},
    {.tokens = 48, .groups = 4},
    {.tokens = 64, .slices = 2},
    {.tokens = 64, .groups = 2},
    {.tokens = 64, .groups = 3},
    {.tokens = 64, .groups = 4},
    {.tokens = 80, .slices = 2},
    {.tokens = 80, .groups = 2},
    {.tokens = 80, .groups = 3},
    {.tokens = 80, .groups = 2, .panels = 2},
    {.tokens = 96, .slices = 2},
    {.tokens = 96, .groups = 2},
    {.tokens = 96, .groups = 3},
    {.tokens = 96, .groups = 2, .panels = 2},
    {.tokens = 112, .groups = 2},
    {.tokens = 112, .groups = 2, .panels = 2},
    {.tokens = 128, .slices = 2},
    {.tokens = 128, .groups = 2},
    {.tokens = 128, .groups = 3},
    {.tokens = 128, .groups = 2, .panels = 2},
    {.tokens = 144, .groups = 2},
    {.tokens = 144, .groups = 2, .panels = 2},
    {.tokens = 176, .groups = 2},
    {.tokens = 176, .groups = 2, .panels = 2},
    {.tokens = 192, .groups = 2},
    {.tokens = 208, .groups = 2},
    {.tokens = 224, .groups = 2},
    {.tokens = 256, .groups = 2},
    {.tokens = 64, .panels = 2, .slices = 2, .token_rows = true},
    {.tokens = 64, .groups = 2, .panels = 2, .token_rows = true},
    {.tokens = 128, .panels = 2, .slices = 2, .token_rows = true},
    {.tokens = 128, .groups = 2, .panels = 2, .token_rows = true},
    {.tokens = 128, .groups = 2, .panels = 2, .token_rows = true, .stacked = true},
});

constexpr auto kPortableTiles = std::to_array<TileShape>({
    {.tokens = 16, .slices = 4},
    {.tokens = 16, .slices = 2},
    {.tokens = 16, .groups = 2},
    {.tokens = 16, .groups = 4},
    {.tokens = 32, .slices = 2},
    {.tokens = 32, .groups = 2},
    {.tokens = 32, .groups = 2, .panels = 2},
    {.tokens = 64, .slices = 2},
    {.tokens = 64, .groups = 2},
    {.tokens = 64, .groups = 2, .panels = 2},
});

constexpr int kMaxStages = 16;
constexpr int kMaxCluster = 4;
/// The parts of a split tile meet in its ring, which `SplitEpilogue` checks.
constexpr int kMaxSplitTokens = 192;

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
  Planner(const Matmul::Problem& problem, const Hardware& hardware, Instructions instructions)
      : problem_(problem),
        hardware_(hardware),
        instructions_(instructions),
        geometry_(problem.weight),
        spread_(problem.rows) {}

  [[nodiscard]] std::vector<TiledPlan> plans() const {
    std::vector<TiledPlan> plans;
    for (const TileShape& tile : tiles()) {
      if (!suits_rows(tile) || !suits_scales(tile) || !fits_registers(tile)) {
        continue;
      }
      const std::int64_t bytes = stage_bytes(tile);
      const auto room = std::min<std::int64_t>(
          (hardware_.shared_memory_bytes - table_bytes()) / bytes, kMaxStages);
      const int stages = static_cast<int>(room) / tile.slices * tile.slices;
      for (int cluster = 1; cluster <= (is_portable() ? 1 : kMaxCluster); ++cluster) {
        const TiledPlan plan = {.instructions = instructions_,
                                .tile = tile,
                                .cluster = cluster,
                                .sharers = cluster == 1 && gains_by_sharing(tile) ? 2 : 1,
                                .stages = stages,
                                .stage_bytes = bytes,
                                .shared_bytes = stages * bytes + table_bytes()};
        if (stages >= 2 * tile.slices && (stages > 2 || is_portable()) &&
            (!plan.is_split() || can_split(plan))) {
          plans.push_back(plan);
        }
      }
    }
    return plans;
  }

  [[nodiscard]] double cycles(const TiledPlan& plan) const {
    constexpr double kMemoryBytesPerCycle = 12.8;  // to each multiprocessor
    const double weight_bytes =
        spread_.active_experts() * static_cast<double>(geometry_.channel_scales_offset());
    const double memory = weight_bytes / hardware_.processors / kMemoryBytesPerCycle;
    const double waves = spread_.expected_waves(
        plan.tile.tokens, channel_tiles(plan.tile) * plan.cluster, hardware_.processors);
    const auto blocks = static_cast<double>(ceil_div(geometry_.blocks, plan.cluster));
    return overlapped({memory, waves * blocks * block_cycles(plan)}) + waves * finish_cycles(plan);
  }

 private:
  [[nodiscard]] bool is_portable() const { return instructions_ == Instructions::portable; }

  [[nodiscard]] std::span<const TileShape> tiles() const {
    return is_portable() ? std::span<const TileShape>(kPortableTiles) : kHopperTiles;
  }

  /// A narrow tile, or a flat one of many groups, is for a problem or a typical expert that it
  /// covers in one go.
  [[nodiscard]] bool suits_rows(const TileShape& tile) const {
    const std::int64_t typical = round_up(spread_.typical_rows(), 16);
    const std::int64_t busiest = round_up(spread_.busiest_rows(), 16);
    const bool is_flat = tile.groups > 2 && tile.channels() > 2 * tile.tokens;
    const std::int64_t least =
        is_flat ? typical : std::min<std::int64_t>(typical, is_portable() ? 32 : 64);
    const bool has_exact_fit = !is_portable() && busiest <= 64;
    return tile.tokens >= least &&
           (has_exact_fit ? tile.tokens <= busiest : tile.tokens < 2 * busiest);
  }

  [[nodiscard]] bool suits_scales(const TileShape& tile) const {
    const device::WeightTile& weights = geometry_.tile;
    return !tile.token_rows ||
           (problem_.weight.has_wide_scales && !weights.is_decoded() && weights.groups() == 1);
  }

  [[nodiscard]] bool fits_registers(const TileShape& tile) const {
    const auto consumer_groups = static_cast<std::size_t>(tile.groups) * tile.slices;
    const int panel_sums = tile.group_tokens() / 2;
    if (is_portable()) {
      // FP8 operands are widened, and their sums may have scales.
      const int sums = tile.panels * panel_sums * (problem_.operand() == DType::e4m3 ? 2 : 1);
      return sums <= (consumer_groups <= 2 ? 64 : 16);
    }
    // By the number of consumer groups, and after what the main loop needs.
    constexpr std::array kRoomForSums = {0, 200, 200, 96, 64};
    return tile.panels * panel_sums + working_registers(tile) <= kRoomForSums.at(consumer_groups);
  }

  /// For two batches of decoded weights or, if sums are promoted, for one product's sums, its
  /// decoded weights and the tokens' scales.
  [[nodiscard]] int working_registers(const TileShape& tile) const {
    if (tile.token_rows) {
      return tile.panels * device::kPanelChannels / 2;
    }
    const int weights = geometry_.tile.is_decoded() ? 16 : 0;
    const int scales = problem_.token_group_columns() == 0 ? 0 : tile.tokens / 4;
    return promotes(problem_) ? tile.tokens / 2 + weights + scales : 2 * weights;
  }

  [[nodiscard]] bool can_split(const TiledPlan& plan) const {
    // A cluster lies within one group of multiprocessors, and those are not all of one size.
    const std::int64_t processors = hardware_.processors * (plan.cluster > 2 ? 85 : 100) / 100;
    const bool parts_fit_ring =
        plan.tile.tokens <= kMaxSplitTokens && (plan.tile.panels == 1 || plan.tile.token_rows);
    const std::int64_t tiles = spread_.most_tiles(plan.tile.tokens) * channel_tiles(plan.tile);
    return parts_fit_ring && tiles * plan.cluster <= processors &&
           std::int64_t{plan.cluster} * plan.tile.slices <= geometry_.blocks;
  }

  /// It saves power where tokens are most of what a block fetches, and costs time at the start.
  [[nodiscard]] bool gains_by_sharing(const TileShape& tile) const {
    const bool can_share =
        !is_portable() && !problem_.product_gathers() && channel_tiles(tile) % 2 == 0;
    const std::int64_t tiles = spread_.most_tiles(tile.tokens) * channel_tiles(tile);
    return can_share && tile.slices == 1 && tile.tokens > tile.channels() &&
           tiles > std::int64_t{2} * hardware_.processors;
  }

  [[nodiscard]] std::int64_t channel_tiles(const TileShape& tile) const {
    return ceil_div(problem_.weight.n, tile.channels());
  }

  [[nodiscard]] std::int64_t table_bytes() const {
    return round_up(problem_.rows.experts, device::kExpertRun) *
           std::int64_t{sizeof(device::ExpertTiles)};
  }

  [[nodiscard]] std::int64_t row_bytes() const {
    return bytes_of(problem_.operand(), geometry_.tile.columns());
  }

  [[nodiscard]] std::int64_t stage_bytes(const TileShape& tile) const {
    const device::StageShape stage = {
        .weights = geometry_.tile,
        .operand_bytes = bit_width(problem_.operand()) / 8,
        .tokens = tile.tokens,
        .groups = tile.groups_across(),
        .panels = tile.panels,
        .token_rows = tile.token_rows,
        .token_scales = problem_.token_group_columns() != 0,
    };
    return stage.bytes() + device::kStageBarrierBytes;
  }

  /// One block along K is bound by what the groups issue together, by the latency of one group's
  /// instructions, or by the copies from L2.
  [[nodiscard]] double block_cycles(const TiledPlan& plan) const {
    constexpr double kStepLatency = 72;
    const TileShape& tile = plan.tile;
    const double steps = static_cast<double>(row_bytes()) / 32 * tile.panels;
    const double step_issue =
        token_cycles(tile) * tile.group_tokens() + (geometry_.tile.is_decoded() ? 23 : 0);
    return overlapped(
        {steps * tile.groups * step_issue, steps * kStepLatency / tile.slices, copy_cycles(plan)});
  }

  [[nodiscard]] double copy_cycles(const TiledPlan& plan) const {
    constexpr double kBytesPerCycle = 83;
    const auto bytes = static_cast<double>(plan.stage_bytes);
    if (problem_.rows.experts == 0) {
      return bytes / kBytesPerCycle;
    }
    // Over experts, all multiprocessors draw on L2 at once, and for long. Shared tokens ease that.
    constexpr double kCrowdedBytesPerCycle = 42;
    constexpr double kSharedTokenSaving = 0.25;
    const auto shared = static_cast<double>(plan.sharers > 1 ? plan.tile.tokens * row_bytes() : 0);
    return (bytes - kSharedTokenSaving * shared) / kCrowdedBytesPerCycle;
  }

  /// What each of a tile's tokens adds to one step.
  [[nodiscard]] double token_cycles(const TileShape& tile) const {
    if (is_portable()) {
      return 1;
    }
    const double product = geometry_.tile.is_decoded() ? 0.345 : 0.43;
    const double promotion = promotes(problem_) ? 0.05 : 0;
    const double token_scales = tile.token_rows ? 0.05 : 0.55;
    return product + promotion + (problem_.token_group_columns() == 0 ? 0 : token_scales);
  }

  static double finish_cycles(const TiledPlan& plan) {
    constexpr double kPairExchange = 2200;
    constexpr double kFurtherPeer = 400;
    const TileShape& tile = plan.tile;
    const double panel_rows = static_cast<double>(tile.tokens) * tile.groups_across() * tile.panels;
    if (!plan.is_split()) {
      return 4.5 * panel_rows;
    }
    const double exchange =
        plan.cluster > 1 ? kPairExchange + kFurtherPeer * (plan.cluster - 2) : 0;
    return 13 * panel_rows * tile.slices + exchange;
  }

  const Matmul::Problem& problem_;
  const Hardware& hardware_;
  Instructions instructions_;
  PackedGeometry geometry_;
  RowSpread spread_;
};

}  // namespace

std::vector<TiledPlan> tiled_plans(const Matmul::Problem& problem, const Hardware& hardware,
                                   Instructions instructions) {
  return Planner(problem, hardware, instructions).plans();
}

TiledPlan plan_tiled(const Matmul::Problem& problem, const Hardware& hardware,
                     Instructions instructions) {
  const Planner planner(problem, hardware, instructions);
  const auto cycles = [&](const TiledPlan& plan) { return planner.cycles(plan); };
  return std::ranges::min(planner.plans(), {}, cycles);
}

}  // namespace narrowgauge::cuda
