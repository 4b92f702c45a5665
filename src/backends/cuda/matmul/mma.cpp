#include "backends/cuda/matmul/mma.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

/// The width of `mma.sync`.
constexpr std::int64_t kMaxTokens = 8;

/// Each block copies all the rows before it starts. Past this size, streaming them is faster.
constexpr std::int64_t kMaxStagedBytes = 96 << 10;

constexpr int kWarps = 16;

/// On each multiprocessor: what memory delivers to it during its latency, with some to spare.
constexpr int kBytesInFlight = 64 << 10;

int round_strips(const MmaPlan& plan) {
  return 16 / plan.tokens;
}

device::MmaSharedLayout shared_layout(const Matmul::Problem& problem, const MmaPlan& plan) {
  const PackedGeometry geometry(problem.weight);
  const std::int64_t columns = geometry.blocks * geometry.tile.columns();
  // Staggers the rows across the banks.
  const int stagger = 16;

  device::MmaSharedLayout layout = {};
  layout.operand_offset = round_strips(plan) * kWarps * plan.tokens * device::kStripChannels * 4;
  const int slot_bytes = geometry.tile.bytes() / device::kPanelStrips;
  layout.operand_offset += kWarps * plan.depth * slot_bytes;
  layout.operand_row_bytes = bytes_of(problem.operand(), columns) + stagger;
  layout.input_offset = layout.operand_offset;
  layout.input_row_bytes = layout.operand_row_bytes;
  if (problem.quantizes()) {
    layout.input_offset += plan.tokens * layout.operand_row_bytes;
    layout.input_row_bytes = bytes_of(problem.input, columns);
  }
  return layout;
}

/// One kernel under two names: first in the list for what it does in a single pass over the
/// weights, and again after `wgmma` for any number of rows, on cards that have nothing better.
class MmaKernel final : public Kernel<Matmul> {
 public:
  enum class Passes : std::uint8_t { one, any };

  explicit MmaKernel(Passes passes) : passes_(passes) {}

  [[nodiscard]] std::string_view name() const override {
    return passes_ == Passes::one ? "cuda.few_rows" : "cuda.mma";
  }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (const Refusal refusal = tensor_core_refusal(problem)) {
      return refusal;
    }
    if (passes_ == Passes::one && problem.rows.count > kMaxTokens) {
      return "more than 8 rows";
    }
    const std::int64_t row_bytes = bytes_of(problem.operand(), problem.weight.k);
    if (passes_ == Passes::one && problem.rows.count * row_bytes > kMaxStagedBytes) {
      return "the rows are too long to copy into every block";
    }
    const MmaPlan plan = plan_mma(problem, hardware);
    const bool is_one_pass = plan.tokens >= problem.rows.count;
    if (shared_bytes(problem, plan) > shared_budget(hardware) ||
        (passes_ == Passes::one && !is_one_pass)) {
      return "the rows do not fit in shared memory";
    }
    if (problem.has_prologue() && !is_one_pass) {
      return "every block would repeat the prologue of many rows";
    }
    return std::nullopt;
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const override {
    return {program_of(problem, plan_mma(problem, hardware))};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    run_plan(problem, plan_mma(problem, execution.hardware), operands, execution);
  }

 private:
  Passes passes_;
};

}  // namespace

MmaPlan plan_mma(const Matmul::Problem& problem, const Hardware& hardware) {
  const auto rows = static_cast<unsigned>(std::min(problem.rows.count, kMaxTokens));
  const int strip_bytes = PackedGeometry(problem.weight).tile.strip_bytes();
  MmaPlan plan = {.tokens = static_cast<int>(std::bit_ceil(rows)),
                  .depth = kBytesInFlight / kWarps / strip_bytes};
  while (plan.tokens > 1 && shared_bytes(problem, plan) > shared_budget(hardware)) {
    plan.tokens /= 2;
  }
  return plan;
}

std::int64_t shared_bytes(const Matmul::Problem& problem, const MmaPlan& plan) {
  const device::MmaSharedLayout layout = shared_layout(problem, plan);
  return layout.input_offset + plan.tokens * layout.input_row_bytes;
}

Program program_of(const Matmul::Problem& problem, const MmaPlan& plan) {
  return {"matmul_mma.cuh", "MmaMatmul",
          matmul_constants(problem, {{"kTokens", plan.tokens},
                                     {"kWarps", kWarps},
                                     {"kDepth", plan.depth},
                                     {"kRoundStrips", round_strips(plan)}})};
}

void run_plan(const Matmul::Problem& problem, const MmaPlan& plan, const Matmul::Operands& operands,
              const Execution& execution) {
  const std::int64_t passes = ceil_div(problem.rows.count, plan.tokens);
  const std::int64_t strips = ceil_div(problem.weight.n, device::kStripChannels);
  // With several passes, many short waves of blocks even out the last one.
  const std::int64_t waves = passes == 1 ? 1 : 8;
  const std::int64_t workers = ceil_div(waves * execution.hardware.processors, passes);

  // Blocks start wherever the previous launch leaves room. Two on one multiprocessor and none on
  // another would take almost twice as long, so each claims over half of the shared memory.
  const std::int64_t over_half = execution.hardware.shared_memory_bytes / 2;
  const LaunchShape shape = {.grid = {passes, std::min(strips, workers)},
                             .shared_bytes = std::max(shared_bytes(problem, plan), over_half)};

  const device::MmaMatmulParams params = {matmul_params(problem, operands),
                                          shared_layout(problem, plan)};
  launch(program_of(problem, plan), shape, &params, execution);
}

const Kernel<Matmul>& few_rows_kernel() {
  static const MmaKernel kKernel(MmaKernel::Passes::one);
  return kKernel;
}

const Kernel<Matmul>& mma_kernel() {
  static const MmaKernel kKernel(MmaKernel::Passes::any);
  return kKernel;
}

}  // namespace narrowgauge::cuda
