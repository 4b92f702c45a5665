#include "backends/cuda/prologue.h"

#include <array>

#include "backends/cuda/kernel_lists.h"
#include "backends/cuda/launch.h"

namespace narrowgauge::cuda {
namespace {

std::string_view norm_tag(const std::optional<Norm>& norm) {
  if (!norm) {
    return "NoNorm";
  }
  return norm->kind == Norm::Kind::rms ? "RmsNorm" : "LayerNorm";
}

std::int64_t working_row_bytes(const Prologue::Problem& problem) {
  return round_up(bytes_of(problem.input, problem.columns), 16);
}

bool fits_shared_memory(const Prologue::Problem& problem, const Hardware& hardware) {
  return working_row_bytes(problem) <= shared_budget(hardware);
}

Program program_of(const Prologue::Problem& problem, const Hardware& hardware) {
  // Wide blocks finish a row soonest. Once rows fill the chip, narrow ones keep more in flight.
  const bool few_rows = problem.rows.count <= std::int64_t{2} * hardware.processors;
  Program program = {"prologue.cuh", "Prologue", prologue_constants(problem)};
  program.constants.push_back({"kWarps", few_rows ? 16 : 4});
  program.constants.push_back({"kInShared", fits_shared_memory(problem, hardware) ? 1 : 0});
  return program;
}

class RowsKernel final : public Kernel<Prologue> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda.rows"; }

  [[nodiscard]] Refusal refusal(const Problem& problem,
                                const Hardware& /*hardware*/) const override {
    if (problem.rows.count > kMaxExtent || problem.columns > kMaxExtent) {
      return "more than 2^30 rows or columns";
    }
    return std::nullopt;
  }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return fits_shared_memory(problem, hardware) ? 0
                                                 : problem.rows.count * working_row_bytes(problem);
  }

  [[nodiscard]] std::vector<Program> programs(const Problem& problem,
                                              const Hardware& hardware) const override {
    return {program_of(problem, hardware)};
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const device::PrologueParams params = {
        .input = input_params(problem, operands.input),
        .workspace = device_bytes(execution.scratch),
        .working_row_bytes = working_row_bytes(problem),
        .output = device_bytes(operands.output.data),
        .output_row_bytes = operands.output.row_bytes,
        .scales = static_cast<float*>(operands.scales),
    };
    const bool in_shared = fits_shared_memory(problem, execution.hardware);
    const LaunchShape shape = {.grid = {problem.rows.count},
                               .shared_bytes = in_shared ? params.working_row_bytes : 0};
    launch(program_of(problem, execution.hardware), shape, &params, execution);
  }
};

}  // namespace

std::vector<Program::Constant> prologue_constants(const Prologue::Problem& problem) {
  return {
      {"Input", problem.input}, {"Operand", problem.output()}, {"Norm", norm_tag(problem.norm)}};
}

bool can_fuse(const Prologue::Problem& problem) {
  return !problem.quantization ||
         *problem.quantization == Quantization{.element = problem.quantization->element};
}

device::InputParams input_params(const Prologue::Problem& problem, const Input& input) {
  return {
      .values = device_bytes(input.values.data),
      .row_bytes = input.values.row_bytes,
      .gather = problem.rows.gathered ? input.gather : nullptr,
      .norm_weight = static_cast<const float*>(input.norm_weight),
      .norm_bias = static_cast<const float*>(input.norm_bias),
      .epsilon = problem.norm ? problem.norm->epsilon : 0,
      .columns = static_cast<int>(problem.columns),
  };
}

KernelList<Prologue> prologue_kernels() {
  static const RowsKernel kRows;
  static const std::array<const Kernel<Prologue>*, 1> kKernels = {&kRows};
  return kKernels;
}

}  // namespace narrowgauge::cuda
