#include "backends/cuda/matmul/wgmma.h"

#include "backends/cuda/compiler.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

struct RegisterShares {
  int producer = 0;
  int consumer = 0;
};

/// A block that has the multiprocessor to itself moves registers to the groups that hold the sums.
RegisterShares register_shares(const WgmmaTile& tile) {
  if (tile.blocks_per_sm > 1 || tile.groups == 1 || tile.groups == 4) {
    return {};
  }
  return tile.groups == 2 ? RegisterShares{40, 232} : RegisterShares{32, 160};
}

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

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return partial_sum_bytes(plan_wgmma(problem, hardware));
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

std::int64_t stage_bytes(const Matmul::Problem& problem, const WgmmaTile& tile) {
  constexpr int kBarrierBytes = 16;
  const device::WeightTile weights = PackedGeometry(problem.weight).tile;
  return bytes_of(problem.operand(), std::int64_t{tile.tokens} * weights.columns()) +
         std::int64_t{tile.groups} * tile.panels * weights.bytes() + kBarrierBytes;
}

std::int64_t partial_sum_bytes(const WgmmaPlan& plan) {
  if (plan.schedule.split_tiles == 0) {
    return 0;
  }
  const std::int64_t segments = plan.workers + plan.schedule.split_tiles;
  return bytes_of(DType::f32,
                  segments * plan.tile.cluster * plan.tile.channels() * plan.tile.tokens);
}

Program program_of(const Matmul::Problem& problem, const WgmmaPlan& plan) {
  const RegisterShares registers = register_shares(plan.tile);
  return {"matmul_wgmma.cuh", "WgmmaMatmul",
          matmul_constants(problem, {{"kTokens", plan.tile.tokens},
                                     {"kGroups", plan.tile.groups},
                                     {"kPanels", plan.tile.panels},
                                     {"kCluster", plan.tile.cluster},
                                     {"kStages", plan.stages},
                                     {"kBlocksPerSm", plan.tile.blocks_per_sm},
                                     {"kProducerRegisters", registers.producer},
                                     {"kConsumerRegisters", registers.consumer}})};
}

void run_plan(const Matmul::Problem& problem, const WgmmaPlan& plan,
              const Matmul::Operands& operands, const Execution& execution) {
  const device::MatmulParams common = matmul_params(problem, operands);
  device::WgmmaMatmulParams params = {
      .activations = {},
      .weight = common.weight,
      .epilogue = common.epilogue,
      .schedule = plan.schedule,
      .partial_sums = device_bytes(execution.scratch),
      .arrivals = execution.counters,
  };
  encode_tensor_map({.matrix = operands.input.values,
                     .rows = problem.rows.count,
                     .column_bytes = bytes_of(problem.input, problem.weight.k),
                     .box_rows = plan.tile.tokens},
                    &params.activations);

  const LaunchShape shape = {.grid = {std::int64_t{plan.workers} * plan.tile.cluster},
                             .shared_bytes = plan.stages * stage_bytes(problem, plan.tile),
                             .cluster = plan.tile.cluster};
  launch(program_of(problem, plan), shape, &params, execution);
}

const Kernel<Matmul>& wgmma_kernel() {
  static const WgmmaKernel kKernel;
  return kKernel;
}

}  // namespace narrowgauge::cuda
