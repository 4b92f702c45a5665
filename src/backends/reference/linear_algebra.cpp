#include <algorithm>

#include "backends/reference/kernels.h"
#include "core/parallel.h"

namespace narrowgauge::reference {

void compute(const MeasureColumns::Problem& problem, const MeasureColumns::Operands& operands,
             int /*threads*/) {
  for (std::int64_t column = 0; column < problem.columns; ++column) {
    const auto measure = [&](MeasureColumns::Measure which) -> float& {
      return operands.measures.row<float>(which)[column];
    };
    double magnitudes = measure(MeasureColumns::kSumOfMagnitudes);
    double squares = measure(MeasureColumns::kSumOfSquares);
    for (std::int64_t row = 0; row < problem.rows; ++row) {
      const float x = load_number(operands.input.row(row), problem.dtype, column);
      magnitudes += std::abs(x);
      squares += double{x} * x;
      measure(MeasureColumns::kLeast) = std::min(measure(MeasureColumns::kLeast), x);
      measure(MeasureColumns::kGreatest) = std::max(measure(MeasureColumns::kGreatest), x);
    }
    measure(MeasureColumns::kSumOfMagnitudes) = static_cast<float>(magnitudes);
    measure(MeasureColumns::kSumOfSquares) = static_cast<float>(squares);
  }
}

void compute(const AddProducts::Problem& problem, const AddProducts::Operands& operands,
             int threads) {
  const Workload rows = {
      .items = problem.rows, .item_cost = problem.depth * problem.columns, .threads = threads};
  parallel_for(rows, [&](std::int64_t row) {
    std::vector<double> products(problem.columns);
    for (std::int64_t step = 0; step < problem.depth; ++step) {
      const double left = load_number(operands.left.row(step), problem.dtype, row);
      const std::vector<float> right =
          read(operands.right.row(step), problem.dtype, problem.columns);
      for (std::int64_t column = 0; column < problem.columns; ++column) {
        products[column] += left * right[column];
      }
    }
    for (std::int64_t column = problem.upper ? row : 0; column < problem.columns; ++column) {
      float& sum = operands.sums.row<float>(row)[column];
      sum = static_cast<float>(problem.subtract ? sum - products[column] : sum + products[column]);
    }
  });
}

void compute(const GatherSymmetric::Problem& problem, const GatherSymmetric::Operands& operands,
             int /*threads*/) {
  for (std::int64_t i = 0; i < problem.size; ++i) {
    for (std::int64_t column = 0; column < problem.width; ++column) {
      const std::int64_t j = i - i % problem.width + column;
      float value = 0;
      if (j < problem.size) {
        const auto [a, b] = std::minmax(operands.order[i], operands.order[j]);
        value = operands.upper.row<float>(a)[b] * (operands.factors[a] * operands.factors[b]);
      }
      operands.output.row<float>(i)[column] = i == j ? value + problem.damping : value;
    }
  }
}

void compute(const FactorRows::Problem& problem, const FactorRows::Operands& operands,
             int /*threads*/) {
  const auto at = [&](std::int64_t row, std::int64_t column) -> float& {
    return operands.matrix.row<float>(row)[column];
  };
  // The rows of D Lᵀ.
  std::vector<std::vector<double>> reduced(problem.rows, std::vector<double>(problem.size));
  for (std::int64_t row = 0; row < problem.rows; ++row) {
    for (std::int64_t column = row; column < problem.size; ++column) {
      double value = at(row, column);
      for (std::int64_t above = 0; above < row; ++above) {
        value -= reduced[above][row] / reduced[above][above] * reduced[above][column];
      }
      reduced[row][column] = value;
    }
    const double pivot = reduced[row][row];
    operands.pivots[row] = static_cast<float>(pivot);
    for (std::int64_t other = row + 1; other < problem.size; ++other) {
      at(other, row) = static_cast<float>(reduced[row][other] / pivot);
      if (other >= problem.rows) {
        at(row, other) = static_cast<float>(reduced[row][other] / std::sqrt(pivot));
      }
    }
  }
}

}  // namespace narrowgauge::reference
