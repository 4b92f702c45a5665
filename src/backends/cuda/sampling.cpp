#include <array>

#include "backends/cuda/device_views.h"
#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/kernels/sampling_params.h"
#include "backends/cuda/launch.h"
#include "backends/cuda/splitting.h"

namespace narrowgauge::cuda {
namespace {

using device::SamplingParams;

Program program_of(std::string_view kernel) {
  return {.header = "sampling.cuh", .kernel = kernel, .constants = {}};
}

/// Its programs and scratch are the same for all settings, which may change from call to call.
class GumbelKernel final : public Kernel<Sampling> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.gumbel_max"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& /*problem*/,
                                           const Hardware& hardware) const override {
    return bytes_of(DType::i64, max_split_blocks(hardware));
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& /*problem*/,
                                              const Hardware& /*hardware*/) const override {
    return {program_of("SampleAll"), program_of("SampleTop")};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const SamplingParams params = {
        .logits = strided_rows(operands.logits),
        .tokens = operands.tokens,
        .vocabulary = static_cast<int>(problem.vocabulary),
        .temperature = problem.temperature,
        .top_k = problem.top_k < problem.vocabulary ? static_cast<int>(problem.top_k) : 0,
        .top_p = problem.top_p,
        .seed = operands.seed,
        .draw = operands.draw,
        .bids = reinterpret_cast<device::u64*>(execution.scratch),
        .counters = execution.counters,
    };
    // When cold, scores are so large that their noise survives only relative to the top logit.
    constexpr float kCold = 1.0F / 16;
    const bool needs_top_logit = params.top_k > 0 || params.top_p < 1 || params.temperature < kCold;
    if (params.temperature > 0 && needs_top_logit) {
      launch(program_of("SampleTop"), {.grid = {.x = problem.rows}}, &params, execution);
      return;
    }
    constexpr std::int64_t kMinBlockTokens = std::int64_t{2} * SamplingParams::kThreads;
    const std::int64_t splits =
        splits_to_fill(execution.hardware, problem.rows, problem.vocabulary / kMinBlockTokens);
    launch(program_of("SampleAll"), {.grid = {.x = problem.rows, .y = splits}}, &params, execution);
  }
};

}  // namespace

KernelList<Sampling> sampling_kernels() {
  static const GumbelKernel kGumbel;
  static const std::array<const Kernel<Sampling>*, 1> kKernels = {&kGumbel};
  return kKernels;
}

}  // namespace narrowgauge::cuda
