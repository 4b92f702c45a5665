#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

class RowEmbedding final : public Kernel<Embedding> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.rows"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, problem.tokens,
                    [&](std::int64_t row) { run_row(problem, operands, row); });
  }

 private:
  static void run_row(const Problem& problem, const Operands& operands, std::int64_t row) {
    const std::int64_t columns = problem.columns;
    const Numbers output(operands.output.row(row), problem.output, columns);
    const Numbers token(operands.token_table.row(operands.tokens[row]), problem.table, columns);
    const auto scaled = [&](std::int64_t column) {
      return token.load(column) * splat(problem.scale);
    };
    if (operands.position_table.data == nullptr) {
      for (std::int64_t column = 0; column < columns; column += kLanes) {
        output.store(column, scaled(column));
      }
      return;
    }
    const Numbers position(operands.position_table.row(operands.positions[row]), problem.table,
                           columns);
    for (std::int64_t column = 0; column < columns; column += kLanes) {
      output.store(column, scaled(column) + position.load(column));
    }
  }
};

}  // namespace

const Kernel<Embedding>& embedding() {
  static const RowEmbedding kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
