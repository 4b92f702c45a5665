#include "backends/reference/kernels.h"

namespace narrowgauge::reference {

void compute(const Embedding::Problem& problem, const Embedding::Operands& operands,
             int /*threads*/) {
  for (std::int64_t row = 0; row < problem.tokens; ++row) {
    std::vector<float> values =
        read(operands.token_table.row(operands.tokens[row]), problem.table, problem.columns);
    for (float& value : values) {
      value *= problem.scale;
    }
    if (operands.position_table.data != nullptr) {
      const std::byte* position = operands.position_table.row(operands.positions[row]);
      for (std::int64_t column = 0; column < problem.columns; ++column) {
        values[column] += load_number(position, problem.table, column);
      }
    }
    store_numbers(operands.output.row(row), problem.output, values);
  }
}

}  // namespace narrowgauge::reference
