#include "backends/cuda/matmul/few_rows.h"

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

int round_strips(const FewRowsPlan& plan) {
  return 16 / plan.tokens;
}

device::FewRowsLayout shared_layout(const Matmul::Problem& problem, const FewRowsPlan& plan) {
  const PackedGeometry geometry(problem.weight);
  const std::int64_t columns = geometry.blocks * geometry.tile.columns();
  // Staggers the rows across the banks.
  const int stagger = 16;

  device::FewRowsLayout layout = {};
  layout.operand_offset =
      std::int64_t{round_strips(plan)} * kWarps * plan.tokens * device::kStripChannels * 4;
  const std::int64_t slot_bytes = geometry.tile.bytes() / device::kPanelStrips;
  layout.operand_offset += slot_bytes * plan.depth * kWarps;
  layout.operand_row_bytes = bytes_of(problem.operand(), columns) + stagger;
  layout.input_offset = layout.operand_offset;
  layout.input_row_bytes = layout.operand_row_bytes;
  if (problem.quantizes()) {
    layout.input_offset += plan.tokens * layout.operand_row_bytes;
    layout.input_row_bytes = bytes_of(problem.input, columns);
  }
  return layout;
}

class FewRowsKernel final : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.few_rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (const Refusal refusal = tensor_core_refusal(problem)) {
      return refusal;
    }
    if (problem.rows.count > kMaxTokens) {
      return "more than 8 rows";
    }
    if (problem.has_prologue() && !can_fuse(problem.prologue())) {
      return "cannot run this prologue itself";
    }
    const std::int64_t row_bytes = bytes_of(problem.operand(), problem.weight.k);
    if (problem.rows.count * row_bytes > kMaxStagedBytes ||
        shared_bytes(problem, plan_few_rows(problem, hardware)) > shared_budget(hardware)) {
      return "the rows are too long to copy into every block";
    }
    return std::nullopt;
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const override {
    return {program_of(problem, plan_few_rows(problem, hardware))};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    run_plan(problem, plan_few_rows(problem, execution.hardware), operands, execution);
  }
};

}  // namespace

FewRowsPlan plan_few_rows(const Matmul::Problem& problem, const Hardware& hardware) {
  const auto rows = static_cast<unsigned>(std::min(problem.rows.count, kMaxTokens));
  const device::WeightTile tile = PackedGeometry(problem.weight).tile;
  // With 4-bit codes, a longer queue delays the first product by more than it saves later.
  const int bytes_in_flight = tile.code_bits == 4 ? kBytesInFlight / 2 : kBytesInFlight;
  FewRowsPlan plan = {.tokens = static_cast<int>(std::bit_ceil(rows)),
                      .depth = bytes_in_flight / kWarps / tile.code_bytes()};
  while (plan.depth > 1 && shared_bytes(problem, plan) > shared_budget(hardware)) {
    --plan.depth;
  }
  return plan;
}

std::int64_t shared_bytes(const Matmul::Problem& problem, const FewRowsPlan& plan) {
  const device::FewRowsLayout layout = shared_layout(problem, plan);
  return layout.input_offset + plan.tokens * layout.input_row_bytes;
}

Program program_of(const Matmul::Problem& problem, const FewRowsPlan& plan) {
  return {"matmul_few_rows.cuh", "FewRowsMatmul",
          matmul_constants(problem, {{"kTokens", plan.tokens},
                                     {"kWarps", kWarps},
                                     {"kDepth", plan.depth},
                                     {"kRoundStrips", round_strips(plan)}})};
}

void run_plan(const Matmul::Problem& problem, const FewRowsPlan& plan,
              const Matmul::Operands& operands, const Execution& execution) {
  const std::int64_t strips = ceil_div(problem.weight.n, device::kStripChannels);

  // Blocks start wherever the previous launch leaves room. Two on one multiprocessor and none on
  // another would take almost twice as long, so each claims over half of the shared memory.
  const std::int64_t over_half = execution.hardware.shared_memory_bytes / 2;
  const LaunchShape shape = {
      .grid = {std::min<std::int64_t>(strips, execution.hardware.processors)},
      .shared_bytes = std::max(shared_bytes(problem, plan), over_half)};

  const device::FewRowsMatmulParams params = {matmul_params(problem, operands),
                                              shared_layout(problem, plan)};
  launch(program_of(problem, plan), shape, &params, execution);
}

const Kernel<Matmul>& few_rows_kernel() {
  static const FewRowsKernel kKernel;
  return kKernel;
}

}  // namespace narrowgauge::cuda
