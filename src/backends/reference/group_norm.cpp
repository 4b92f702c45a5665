#include "backends/reference/kernels.h"

namespace narrowgauge::reference {
namespace {

struct Group {
  std::int64_t first_row = 0;
  std::int64_t end_row = 0;
  std::int64_t first_column = 0;
};

void normalise(const GroupNorm::Problem& problem, const GroupNorm::Operands& operands,
               const Group& group) {
  const std::int64_t offset = bytes_of(problem.dtype, group.first_column);
  const auto row_values = [&](std::int64_t row) {
    return read(operands.input.row(row) + offset, problem.dtype, problem.group_columns);
  };
  const auto mean_of = [&](const auto& term) {
    double sum = 0;
    for (std::int64_t row = group.first_row; row < group.end_row; ++row) {
      for (const float x : row_values(row)) {
        sum += term(x);
      }
    }
    return sum / static_cast<double>((group.end_row - group.first_row) * problem.group_columns);
  };
  const double mean = mean_of([](double x) { return x; });
  const double variance = mean_of([&](double x) { return (x - mean) * (x - mean); });

  for (std::int64_t row = group.first_row; row < group.end_row; ++row) {
    std::vector<float> values = row_values(row);
    for (std::int64_t column = group.first_column; float& x : values) {
      const double standard = (x - mean) / std::sqrt(variance + problem.epsilon);
      x = static_cast<float>(standard * operands.weight[column] + operands.bias[column]);
      ++column;
    }
    store_numbers(operands.output.row(row) + offset, problem.dtype, values);
  }
}

}  // namespace

void compute(const GroupNorm::Problem& problem, const GroupNorm::Operands& operands,
             int /*threads*/) {
  for (std::int64_t sequence = 0; sequence < problem.batch.sequences; ++sequence) {
    for (std::int64_t group = 0; group < problem.groups; ++group) {
      normalise(problem, operands,
                {.first_row = operands.first_token[sequence],
                 .end_row = operands.first_token[sequence + 1],
                 .first_column = group * problem.group_columns});
    }
  }
}

}  // namespace narrowgauge::reference
