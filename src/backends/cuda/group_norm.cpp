#include <array>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/group_norm_params.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

class BlockPerGroup final : public Kernel<GroupNorm> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.groups"; }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& /*hardware*/) const override {
    return {program(problem)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::GroupNormParams params = {
        .first_token = operands.first_token,
        .input = strided_rows(operands.input),
        .weight = operands.weight,
        .bias = operands.bias,
        .output = strided_rows(operands.output),
        .groups = static_cast<int>(problem.groups),
        .group_columns = static_cast<int>(problem.group_columns),
        .epsilon = problem.epsilon,
    };
    const Grid grid = {.x = problem.batch.sequences * problem.groups};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  static Program program(const Problem& problem) {
    return {.header = "group_norm.cuh",
            .kernel = "NormaliseGroups",
            .constants = {{"T", problem.dtype}}};
  }
};

}  // namespace

KernelList<GroupNorm> group_norm_kernels() {
  static const BlockPerGroup kBlockPerGroup;
  static const std::array<const Kernel<GroupNorm>*, 1> kKernels = {&kBlockPerGroup};
  return kKernels;
}

}  // namespace narrowgauge::cuda
