#include "backends/cuda/matmul/wgmma.h"

#include <algorithm>

#include "backends/cuda/compiler.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

/// A band of this many tokens stays in L2 while the weights stream past it.
constexpr int kBandTokens = 2048;

class WgmmaKernel final : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.wgmma"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (hardware.compute_capability != kHopperCapability) {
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

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const override {
    return {program_of(problem, plan_wgmma(problem, hardware))};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    run_plan(problem, plan_wgmma(problem, execution.hardware), operands, execution);
  }
};

}  // namespace

Program program_of(const Matmul::Problem& problem, const WgmmaPlan& plan) {
  return {"matmul_wgmma.cuh", "WgmmaMatmul",
          matmul_constants(problem, {{"kTokens", plan.tile.tokens},
                                     {"kGroups", plan.tile.groups},
                                     {"kPanels", plan.tile.panels},
                                     {"kSlices", plan.tile.slices},
                                     {"kSplit", plan.is_split() ? 1 : 0},
                                     {"kStages", plan.stages}})};
}

void run_plan(const Matmul::Problem& problem, const WgmmaPlan& plan,
              const Matmul::Operands& operands, const Execution& execution) {
  const std::int64_t channel_tiles = ceil_div(problem.weight.n, plan.tile.channels());
  const std::int64_t token_tiles = ceil_div(problem.rows.count, plan.tile.tokens);
  const std::int64_t band = std::min<std::int64_t>(token_tiles, kBandTokens / plan.tile.tokens);

  const device::MatmulParams common = matmul_params(problem, operands);
  device::WgmmaMatmulParams params = {
      .activations = {},
      .weight = common.weight,
      .epilogue = common.epilogue,
      .grid = {.channel_tiles = static_cast<unsigned>(channel_tiles),
               .token_tiles = static_cast<unsigned>(token_tiles),
               .band = static_cast<unsigned>(band)},
  };
  encode_tensor_map({.matrix = operands.input.values,
                     .rows = problem.rows.count,
                     .column_bytes = bytes_of(problem.input, problem.weight.k),
                     .box_rows = plan.tile.tokens},
                    &params.activations);

  const std::int64_t tiles = channel_tiles * token_tiles;
  const std::int64_t blocks = plan.is_split()
                                  ? tiles * plan.cluster
                                  : std::min<std::int64_t>(tiles, execution.hardware.processors);
  const LaunchShape shape = {
      .grid = {blocks}, .shared_bytes = plan.stages * plan.stage_bytes, .cluster = plan.cluster};
  launch(program_of(problem, plan), shape, &params, execution);
}

const Kernel<Matmul>& wgmma_kernel() {
  static const WgmmaKernel kKernel;
  return kKernel;
}

}  // namespace narrowgauge::cuda
