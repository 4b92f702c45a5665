#include <array>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/weight_rounding_params.h"
#include "backends/cuda/single_launch.h"

namespace narrowgauge::cuda {
namespace {

constexpr std::int64_t kBlockChannels = device::GriddedWeight::kBlockChannels;

template <class Problem, class Operands>
device::GriddedWeight gridded_weight(const Problem& problem, const Operands& operands) {
  const CodeSet codes = code_set_of(problem.element);
  return {
      .weights = strided_rows(operands.weights),
      .steps = strided_rows(operands.grid.steps),
      .offsets = strided_rows(operands.grid.offsets),
      .channels = static_cast<int>(problem.channels),
      .group_size = static_cast<int>(problem.group_size),
      .lowest = codes.lowest,
      .highest = codes.highest,
      .flat = codes.flat,
      .carrier = codes.carrier,
  };
}

class ScorePerThread final : public SingleLaunch<ScoreRounding> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.channels"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::ScoreRoundingParams params = {
        .weight = gridded_weight(problem, operands),
        .metric = operands.metric,
        .scores = strided_rows(operands.scores),
        .inputs = static_cast<int>(problem.inputs),
        .span = static_cast<int>(problem.span()),
    };
    const Grid grid = {.x = problem.runs(), .y = ceil_div(problem.channels, kBlockChannels)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& problem) const override {
    return {.header = "weight_rounding.cuh",
            .kernel = "ScoreRounding",
            .constants = {{"kMetricWidth", problem.metric_width()}}};
  }
};

class ChannelPerThread final : public SingleLaunch<RoundInputs> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.channels"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::RoundInputsParams params = {
        .weight = gridded_weight(problem, operands),
        .inputs = operands.inputs,
        .feedback = strided_rows(operands.feedback),
        .errors = strided_rows(operands.errors),
        .count = static_cast<int>(problem.count),
    };
    const Grid grid = {.x = ceil_div(problem.channels, kBlockChannels)};
    launch(program(problem), {.grid = grid}, &params, execution);
  }

 private:
  [[nodiscard]] Program program(const Problem& /*problem*/) const override {
    return {.header = "weight_rounding.cuh",
            .kernel = "RoundInputs",
            .constants = {{"kMaxCount", RoundInputs::kMaxCount}}};
  }
};

}  // namespace

KernelList<ScoreRounding> score_rounding_kernels() {
  static const ScorePerThread kScorePerThread;
  static const std::array<const Kernel<ScoreRounding>*, 1> kKernels = {&kScorePerThread};
  return kKernels;
}

KernelList<RoundInputs> round_inputs_kernels() {
  static const ChannelPerThread kChannelPerThread;
  static const std::array<const Kernel<RoundInputs>*, 1> kKernels = {&kChannelPerThread};
  return kKernels;
}

}  // namespace narrowgauge::cuda
