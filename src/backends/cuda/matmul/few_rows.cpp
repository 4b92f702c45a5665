#include "backends/cuda/matmul/few_rows.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/launch.h"
#include "backends/cuda/matmul/recent_plans.h"
#include "backends/cuda/matmul/row_spread.h"

namespace narrowgauge::cuda {
namespace {

/// The width of `mma.sync`.
constexpr std::int64_t kMaxTokens = 8;

/// Each block copies all the rows before it starts. Past this size, streaming them is faster.
constexpr std::int64_t kMaxStagedBytes = 96 << 10;

/// Each block lists all the experts' rows before it starts.
constexpr std::int64_t kMaxExpertRows = 256;
static_assert(kMaxExperts <= device::FewRowsMatmulParams::kMaxExperts);

/// With more tokens, the tiled kernels gather experts' rows faster.
constexpr std::int64_t kMaxSources = 4;

constexpr int kWarps = 16;

/// A longer queue keeps memory busier, but delays the first product. A long stream repays that,
/// except of e2m1.
int queue_depth(const Matmul::Problem& problem, const Hardware& hardware) {
  constexpr std::int64_t kLongStreamWeights = 384 << 10;  // to each multiprocessor
  constexpr int kLongStreamDepth = 4;
  const WeightSpec& weight = problem.weight;
  const bool is_long = weight.n * weight.k >= kLongStreamWeights * hardware.processors;
  if (is_long && problem.rows.experts == 0 && weight.element != DType::e2m1) {
    return kLongStreamDepth;
  }
  // What memory delivers to a multiprocessor during its latency, with some to spare.
  constexpr int kBytesInFlight = 64 << 10;
  const device::WeightTile tile = PackedGeometry(weight).tile;
  const int bytes_in_flight = tile.code_bits == 4 ? kBytesInFlight / 2 : kBytesInFlight;
  return bytes_in_flight / kWarps / tile.code_bytes();
}

/// As many as have a thread for each pair of outputs, and 16 KiB for their partial sums.
int round_strips(const FewRowsPlan& plan) {
  return std::min(64, 256 / plan.team_warps) / plan.tokens;
}

/// The most rows that can meet one weight, unless a token names an expert twice.
std::int64_t most_rows(const Rows& rows) {
  return rows.sources != 0 ? std::min(rows.count, rows.sources) : rows.count;
}

/// The rows of a busy expert, if the routes are even. One with more than a block holds is still
/// right, but its weight is read again.
std::int64_t usual_rows(const Rows& rows) {
  return std::min(RowSpread(rows).busiest_rows(), most_rows(rows));
}

/// Experts can be so narrow that K has fewer blocks than there are warps. This is the largest team
/// whose members have two turns on a strip, and seldom idle.
int team_warps_for(std::int64_t blocks) {
  int warps = kWarps;
  while (warps > 2 && (blocks <= warps || round_up(blocks, warps) * 9 > blocks * 10)) {
    warps /= 2;
  }
  return warps;
}

Refusal rows_refusal(const Matmul::Problem& problem) {
  const Rows& rows = problem.rows;
  if (rows.experts == 0) {
    return rows.count > kMaxTokens ? Refusal("more than 8 rows") : std::nullopt;
  }
  if (rows.gathered && rows.sources > kMaxSources) {
    return "gathers from more than 4 rows";
  }
  if (rows.count > kMaxExpertRows || usual_rows(rows) > kMaxTokens) {
    return "more than 256 rows, or likely more than 8 for an expert";
  }
  if (rows.count * problem.weight.n > kMaxExtent) {
    return "more than 2^30 outputs";
  }
  return std::nullopt;
}

void launch_plan(const Matmul::Problem& problem, const FewRowsPlan& plan,
                 const LoadedKernel& kernel, const Matmul::Operands& operands,
                 const Execution& execution) {
  const std::int64_t most_batches = problem.rows.experts != 0 ? problem.rows.count : 1;
  const std::int64_t strips = most_batches * ceil_div(problem.weight.n, device::kStripChannels);

  // Blocks start wherever the previous launch leaves room. Two on one multiprocessor and none on
  // another would take almost twice as long, so each claims over half of the shared memory.
  const std::int64_t over_half = execution.hardware.shared_memory_bytes / 2;
  const LaunchShape shape = {
      .grid = {std::min<std::int64_t>(strips, execution.hardware.processors)},
      .shared_bytes = std::max(plan.shared_bytes, over_half)};

  const device::FewRowsMatmulParams params = {matmul_params(problem, operands), plan.layout};
  launch(kernel, shape, &params, execution);
}

class FewRowsKernel final : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.few_rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem, const Hardware& hardware) const override {
    if (const Refusal refusal = tensor_core_refusal(problem)) {
      return refusal;
    }
    if (const Refusal refusal = rows_refusal(problem)) {
      return refusal;
    }
    if (problem.has_prologue() && !can_fuse(problem.prologue())) {
      return "cannot run this prologue itself";
    }
    const std::int64_t row_bytes = bytes_of(problem.operand(), problem.weight.k);
    const std::int64_t weights = std::max<std::int64_t>(problem.rows.experts, 1);
    if (ceil_div(problem.rows.count, weights) * row_bytes > kMaxStagedBytes ||
        plan_few_rows(problem, hardware).shared_bytes > shared_budget(hardware)) {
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
    thread_local RecentPlans<FewRowsPlan> recent;
    const auto plan = [&] { return plan_few_rows(problem, execution.hardware); };
    const auto& found = recent.find(problem, execution.device, plan);
    launch_plan(problem, found.plan, *found.kernel, operands, execution);
  }
};

}  // namespace

void lay_out(const Matmul::Problem& problem, FewRowsPlan& plan) {
  const PackedGeometry geometry(problem.weight);
  const std::int64_t columns = geometry.blocks * geometry.tile.columns();
  // Staggers the rows across the banks.
  const int stagger = 16;

  device::FewRowsLayout& layout = plan.layout;
  layout.operand_offset =
      std::int64_t{round_strips(plan)} * plan.team_warps * plan.tokens * device::kStripChannels * 4;
  const std::int64_t slot_bytes = geometry.tile.bytes() / device::kPanelStrips;
  layout.operand_offset += slot_bytes * plan.depth * kWarps;
  layout.operand_row_bytes = bytes_of(problem.operand(), columns) + stagger;
  layout.input_offset = layout.operand_offset;
  layout.input_row_bytes = layout.operand_row_bytes;
  if (problem.quantizes()) {
    layout.input_offset += plan.tokens * layout.operand_row_bytes;
    layout.input_row_bytes = bytes_of(problem.input, columns);
  }
  layout.batch_offset = layout.input_offset + plan.tokens * layout.input_row_bytes;

  const std::int64_t batches = problem.rows.experts != 0 ? problem.rows.count : 0;
  plan.shared_bytes = layout.batch_offset + batches * std::int64_t{sizeof(device::TokenBatch)};
}

FewRowsPlan plan_few_rows(const Matmul::Problem& problem, const Hardware& hardware) {
  const auto rows = static_cast<unsigned>(std::min(most_rows(problem.rows), kMaxTokens));
  const PackedGeometry geometry(problem.weight);
  FewRowsPlan plan = {
      .tokens = static_cast<int>(std::bit_ceil(rows)),
      .depth = queue_depth(problem, hardware),
      .team_warps = problem.rows.experts != 0 ? team_warps_for(geometry.blocks) : kWarps};
  lay_out(problem, plan);

  const auto fits = [&] { return plan.shared_bytes <= shared_budget(hardware); };
  while (!fits() && plan.tokens / 2 >= usual_rows(problem.rows)) {
    plan.tokens /= 2;
    lay_out(problem, plan);
  }
  // Rather than run on a queue of one, experts leave their prologue to a pass of its own.
  const int least_depth = problem.rows.experts != 0 ? 2 : 1;
  while (!fits() && plan.depth > least_depth) {
    --plan.depth;
    lay_out(problem, plan);
  }
  return plan;
}

Program program_of(const Matmul::Problem& problem, const FewRowsPlan& plan) {
  return {"matmul_few_rows.cuh", "FewRowsMatmul",
          matmul_constants(problem, {{"kTokens", plan.tokens},
                                     {"kWarps", kWarps},
                                     {"kTeamWarps", plan.team_warps},
                                     {"kDepth", plan.depth},
                                     {"kRoundStrips", round_strips(plan)}})};
}

void run_plan(const Matmul::Problem& problem, const FewRowsPlan& plan,
              const Matmul::Operands& operands, const Execution& execution) {
  const LoadedKernel& kernel = Gpu::at(execution.device.index).kernel(program_of(problem, plan));
  launch_plan(problem, plan, kernel, operands, execution);
}

const Kernel<Matmul>& few_rows_kernel() {
  static const FewRowsKernel kKernel;
  return kKernel;
}

}  // namespace narrowgauge::cuda
