#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/row_scaling.h"

namespace narrowgauge::reference {
namespace {

void normalise(std::span<float> values, const Norm& norm, const Input& input, DType type) {
  const auto count = static_cast<double>(values.size());
  const double mean = norm.kind == Norm::Kind::layer
                          ? std::accumulate(values.begin(), values.end(), 0.0) / count
                          : 0;
  double squares = 0;
  for (const float value : values) {
    squares += (value - mean) * (value - mean);
  }
  const double deviation = std::sqrt(squares / count + norm.epsilon);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double bias =
        input.norm_bias != nullptr ? static_cast<const float*>(input.norm_bias)[i] : 0;
    const double normed =
        (values[i] - mean) / deviation * static_cast<const float*>(input.norm_weight)[i] + bias;
    values[i] = round_to(type, static_cast<float>(normed));
  }
}

float largest_magnitude(std::span<const float> values, DType type) {
  float largest = RowScaling::floor(type);
  for (const float value : values) {
    if (std::isnan(value)) {
      return value;
    }
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

}  // namespace

void compute(const Prologue::Problem& problem, const Prologue::Operands& operands, int threads) {
  const Input& input = operands.input;
  const Workload rows = {
      .items = problem.rows.count, .item_cost = problem.columns, .threads = threads};
  parallel_for(rows, [&](std::int64_t row) {
    const std::int64_t source = problem.rows.gathered ? input.gather[row] : row;
    std::vector<float> values = read(input.values.row(source), problem.input, problem.columns);
    if (problem.norm) {
      normalise(values, *problem.norm, input, problem.input);
    }
    if (problem.quantization) {
      const auto scaling =
          RowScaling::of(largest_magnitude(values, problem.input), problem.output());
      static_cast<float*>(operands.scales)[row] = scaling.scale;
      for (float& value : values) {
        value *= scaling.multiplier;
      }
    }
    store_numbers(operands.output.row(row), problem.output(), values);
  });
}

}  // namespace narrowgauge::reference
