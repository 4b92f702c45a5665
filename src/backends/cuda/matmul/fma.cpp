#include <algorithm>

#include "backends/cuda/launch.h"
#include "backends/cuda/matmul/common.h"

namespace narrowgauge::cuda {
namespace {

constexpr int kWarpChannels = 4;

int tokens_per_block(const Matmul::Problem& problem) {
  const std::int64_t weights = std::max<std::int64_t>(problem.rows.experts, 1);
  return problem.rows.count <= 2 * weights ? 1 : 8;
}

Program program_of(const Matmul::Problem& problem) {
  return {"matmul_fma.cuh", "FmaMatmul",
          matmul_constants(
              problem, {{"kWarpChannels", kWarpChannels}, {"kTokens", tokens_per_block(problem)}})};
}

class FmaKernel final : public Kernel<Matmul> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.fma"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (problem.has_prologue()) {
      return "has no prologue";
    }
    return size_refusal(problem);
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program_of(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::MatmulParams params = matmul_params(problem, operands);
    const std::int64_t strips = ceil_div(problem.weight.n, device::kStripChannels);
    const std::int64_t token_groups = ceil_div(problem.rows.count, tokens_per_block(problem));
    launch(program_of(problem), {.grid = {strips * token_groups}}, &params, execution);
  }
};

}  // namespace

const Kernel<Matmul>& fma_kernel() {
  static const FmaKernel kKernel;
  return kKernel;
}

}  // namespace narrowgauge::cuda
