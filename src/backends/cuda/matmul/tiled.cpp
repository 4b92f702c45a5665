#include "backends/cuda/matmul/tiled.h"

#include <algorithm>

#include "backends/cuda/compiler.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/matmul/recent_plans.h"
#include "backends/cuda/matmul/row_spread.h"

namespace narrowgauge::cuda {
namespace {

/// A band of this many tokens stays in L2 while the weights stream past it.
constexpr int kBandTokens = 2048;

/// What group scales are multiplied by as they go into FP8 operands, so that the largest weight is
/// near the top of that type's range; 0 if they do not go there.
int fold_gain(const Matmul::Problem& problem) {
  const PackedGeometry geometry(problem.weight);
  if (problem.math != Math::fast || geometry.tile.order != device::CodeOrder::double_pairs ||
      !geometry.has_unit_scales() || problem.token_group_columns() != 0) {
    return 0;
  }
  return problem.weight.element == DType::e4m3   ? 1
         : problem.weight.element == DType::e2m1 ? 64
                                                 : 16;
}

int gain_of(const Matmul::Problem& problem, const TiledPlan& plan) {
  return plan.instructions == Instructions::hopper ? std::max(fold_gain(problem), 1) : 1;
}

void launch_plan(const Matmul::Problem& problem, const TiledPlan& plan, const LoadedKernel& kernel,
                 const Matmul::Operands& operands, const Execution& execution) {
  const std::int64_t channel_tiles =
      ceil_div(problem.weight.n, std::int64_t{plan.tile.channels()} * plan.sharers);
  const std::int64_t token_tiles = RowSpread(problem.rows).most_tiles(plan.tile.tokens);
  const std::int64_t band = std::min<std::int64_t>(token_tiles, kBandTokens / plan.tile.tokens);

  device::TiledMatmulParams params = {
      .activations = {},
      .last_activations = {},
      .matmul = matmul_params(problem, operands),
      .grid = {.channel_tiles = static_cast<unsigned>(channel_tiles),
               .token_tiles = static_cast<unsigned>(token_tiles),
               .band = static_cast<unsigned>(band)},
  };
  params.matmul.epilogue.sum_factor = 1.0F / static_cast<float>(gain_of(problem, plan));
  if (plan.instructions == Instructions::hopper && !problem.product_gathers()) {
    SwizzledBoxes boxes = {.matrix = operands.input.values,
                           .rows = problem.rows.count,
                           .column_bytes = bytes_of(problem.input, problem.weight.k),
                           .box_rows = plan.tile.tokens / plan.sharers};
    encode_tensor_map(boxes, execution.device, &params.activations);
    boxes.box_rows = static_cast<int>(boxes.rows % boxes.box_rows);
    if (boxes.box_rows != 0 && problem.rows.experts == 0) {
      encode_tensor_map(boxes, execution.device, &params.last_activations);
    }
  }

  const std::int64_t tiles = channel_tiles * token_tiles;
  const int cluster = plan.cluster * plan.sharers;
  const std::int64_t clusters =
      plan.is_split() ? tiles
                      : std::min<std::int64_t>(tiles, execution.hardware.processors / cluster);
  const LaunchShape shape = {
      .grid = {clusters * cluster}, .shared_bytes = plan.shared_bytes, .cluster = cluster};
  launch(kernel, shape, &params, execution);
}

class TiledKernel final : public Kernel<Matmul> {
 public:
  explicit TiledKernel(Instructions instructions) : instructions_(instructions) {}

  [[nodiscard]] std::string_view name() const override {
    return instructions_ == Instructions::hopper ? "cuda.wgmma" : "cuda.mma";
  }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (instructions_ == Instructions::hopper && hardware.compute_capability != kHopperCapability) {
      return "needs compute capability 9.0 (Hopper)";
    }
    if (const Refusal refusal = tensor_core_refusal(problem)) {
      return refusal;
    }
    if (problem.has_prologue()) {
      return "has no prologue";
    }
    if (!problem.input_aligned) {
      return "the input's rows are not aligned to 16 bytes";
    }
    return std::nullopt;
  }

  /// TMA cannot gather. A copy of all slots' rows repays itself if the product is bound by
  /// arithmetic, and a slot meets many channels here, on average.
  [[nodiscard]] bool prefers_gathered_rows(const Problem& problem) const override {
    constexpr std::int64_t kLeastChannels = 8192;
    constexpr std::int64_t kLeastExpertRows = 256;
    const Rows& rows = problem.rows;
    return instructions_ == Instructions::hopper && problem.product_gathers() &&
           rows.count >= kLeastExpertRows * rows.all_experts() &&
           problem.weight.n * rows.experts >= kLeastChannels * rows.all_experts();
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const override {
    return {program_of(problem, plan_tiled(problem, hardware, instructions_))};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    thread_local RecentPlans<TiledPlan> on_hopper;
    thread_local RecentPlans<TiledPlan> portable;
    RecentPlans<TiledPlan>& recent = instructions_ == Instructions::hopper ? on_hopper : portable;
    const auto plan = [&] { return plan_tiled(problem, execution.hardware, instructions_); };
    const auto& found = recent.find(problem, execution.device, plan);
    launch_plan(problem, found.plan, *found.kernel, operands, execution);
  }

 private:
  Instructions instructions_;
};

}  // namespace

bool promotes(const Matmul::Problem& problem) {
  if (problem.operand() != DType::e4m3 || fold_gain(problem) > 0) {
    return false;
  }
  return problem.math == Math::exact || problem.weight.has_group_scales() ||
         problem.token_group_columns() != 0;
}

Program program_of(const Matmul::Problem& problem, const TiledPlan& plan) {
  return {
      "matmul_tiled.cuh", "TiledMatmul",
      matmul_constants(problem, {{"kTokens", plan.tile.tokens},
                                 {"kGroups", plan.tile.groups},
                                 {"kPanels", plan.tile.panels},
                                 {"kSlices", plan.tile.slices},
                                 {"kTokenRows", plan.tile.token_rows ? 1 : 0},
                                 {"kStacked", plan.tile.stacked ? 1 : 0},
                                 {"kSplit", plan.is_split() ? 1 : 0},
                                 {"kSharers", plan.sharers},
                                 {"kStages", plan.stages},
                                 {"kPortable", plan.instructions == Instructions::portable ? 1 : 0},
                                 {"kPromotes", promotes(problem) ? 1 : 0},
                                 {"kGain", gain_of(problem, plan)}})};
}

void run_plan(const Matmul::Problem& problem, const TiledPlan& plan,
              const Matmul::Operands& operands, const Execution& execution) {
  const LoadedKernel& kernel = Gpu::at(execution.device.index).kernel(program_of(problem, plan));
  launch_plan(problem, plan, kernel, operands, execution);
}

const Kernel<Matmul>& wgmma_kernel() {
  static const TiledKernel kKernel(Instructions::hopper);
  return kKernel;
}

const Kernel<Matmul>& mma_kernel() {
  static const TiledKernel kKernel(Instructions::portable);
  return kKernel;
}

}  // namespace narrowgauge::cuda
