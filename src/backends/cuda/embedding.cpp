#include <array>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/embedding_params.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

class GatherKernel final : public Kernel<Embedding> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.gather"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    using device::EmbeddingParams;
    const EmbeddingParams params = {
        .tokens = operands.tokens,
        .token_table = strided_rows(operands.token_table),
        .positions = operands.positions,
        .position_table = strided_rows(operands.position_table),
        .output = strided_rows(operands.output),
        .columns = problem.columns,
        .scale = problem.scale,
    };
    const Grid grid = {.x = problem.tokens,
                       .y = ceil_div(problem.columns, EmbeddingParams::kBlockColumns)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  static Program program(const Problem& problem) {
    return {.header = "embedding.cuh",
            .kernel = "EmbedTokens",
            .constants = {{"Table", problem.table}, {"Output", problem.output}}};
  }
};

}  // namespace

KernelList<Embedding> embedding_kernels() {
  static const GatherKernel kGather;
  static const std::array<const Kernel<Embedding>*, 1> kKernels = {&kGather};
  return kKernels;
}

}  // namespace narrowgauge::cuda
