#include <algorithm>
#include <array>
#include <bit>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/routing_params.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/scaling.h"

namespace narrowgauge::cuda {
namespace {

using device::CombineParams;

Program program_of(const Combine::Problem& problem, bool aligned) {
  const bool regular =
      aligned && bytes_of(problem.input, problem.columns) % CombineParams::kChunkBytes == 0;
  // Moving elements one by one takes the registers that a longer batch would need.
  const std::int64_t max_batch = regular ? 8 : 2;
  const auto batch = std::bit_ceil(static_cast<unsigned>(std::min(problem.slots, max_batch)));
  return {.header = "combine.cuh",
          .kernel = "CombineRows",
          .constants = {{"Input", problem.input},
                        {"Output", problem.output},
                        {"kBatch", std::int64_t{batch}},
                        flag("kRegular", regular)}};
}

class OrderedSumKernel final : public Kernel<Combine> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.ordered_sum"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program_of(problem, true), program_of(problem, false)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const CombineParams params = {
        .rows = strided_rows(operands.rows),
        .slot_rows = operands.slot_rows,
        .weights = operands.weights,
        .shared = strided_rows(operands.shared),
        .shared_logits = strided_rows(operands.shared_logits),
        .residual = strided_rows(operands.residual),
        .output = strided_rows(operands.output),
        .slots = static_cast<int>(problem.slots),
        .columns = static_cast<int>(problem.columns),
    };
    const bool aligned = operands.residual.is_aligned() && operands.output.is_aligned();
    constexpr int kBlockBytes = CombineParams::kThreads * CombineParams::kChunkBytes;
    const Grid grid = {.x = problem.tokens,
                       .y = ceil_div(bytes_of(problem.input, problem.columns), kBlockBytes)};
    launch(program_of(problem, aligned), {.grid = grid}, &params, execution);
  }
};

}  // namespace

KernelList<Combine> combine_kernels() {
  static const OrderedSumKernel kOrderedSum;
  static const std::array<const Kernel<Combine>*, 1> kKernels = {&kOrderedSum};
  return kKernels;
}

}  // namespace narrowgauge::cuda
