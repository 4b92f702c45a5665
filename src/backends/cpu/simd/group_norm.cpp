#include <cmath>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/spans.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// A thread gathers one group of one sequence, so that memory is read once.
class GatheredGroups final : public Kernel<GroupNorm> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.groups"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return bytes_of(DType::f32, hardware.processors * buffer_floats(problem));
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    auto* const buffers = reinterpret_cast<float*>(execution.scratch);
    const std::int64_t tasks = problem.batch.sequences * problem.groups;
    parallel_for(execution.hardware.processors, tasks, [&](std::int64_t task, int thread) {
      run_group(problem, operands, task, buffers + thread * buffer_floats(problem));
    });
  }

 private:
  static std::int64_t buffer_floats(const Problem& problem) {
    return problem.batch.max_new_tokens * problem.group_columns + kSpanSlack;
  }

  static void run_group(const Problem& problem, const Operands& operands, std::int64_t task,
                        float* buffer) {
    const std::int64_t width = problem.group_columns;
    const std::int64_t first_row = operands.first_token[task / problem.groups];
    const std::int64_t rows = operands.first_token[task / problem.groups + 1] - first_row;
    const std::int64_t first_column = task % problem.groups * width;
    const std::int64_t offset = bytes_of(problem.dtype, first_column);

    const std::span<float> values(buffer, rows * width);
    for (std::int64_t row = 0; row < rows; ++row) {
      read_floats(operands.input.row(first_row + row) + offset, problem.dtype,
                  values.subspan(row * width, width));
    }
    const float mean = mean_of(values);
    const float factor = 1 / std::sqrt(mean_square_about(mean, values) + problem.epsilon);

    const Numbers weight = floats(operands.weight + first_column, width);
    const Numbers bias = floats(operands.bias + first_column, width);
    for (std::int64_t row = 0; row < rows; ++row) {
      const Numbers output(operands.output.row(first_row + row) + offset, problem.dtype, width);
      for (std::int64_t column = 0; column < width; column += kLanes) {
        const Floats standard = (load(&values[row * width + column]) - splat(mean)) * splat(factor);
        output.store(column, standard * weight.load(column) + bias.load(column));
      }
    }
  }
};

}  // namespace

const Kernel<GroupNorm>& group_norm() {
  static const GatheredGroups kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
