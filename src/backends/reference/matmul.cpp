#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/reference/kernels.h"
#include "backends/reference/layout.h"
#include "core/parallel.h"

namespace narrowgauge::reference {
namespace {

double activate(Activation activation, double x) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  switch (activation) {
    case Activation::identity:
      break;
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu:
      return x / 2 * std::erfc(-x / sqrt2);
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(sqrt2 * inv_sqrtpi * (x + 0.044715 * x * x * x)));
  }
  return x;
}

/// One channel of the product, for every row, up to and including the bias. Scales multiply the sum
/// of their group, so no decoded weight is ever rounded.
std::vector<double> channel_sums(const Matmul::Problem& problem, const Matmul::Operands& operands,
                                 std::span<const float> inputs, std::int64_t channel) {
  const WeightSpec& spec = problem.weight;
  const PlainLayout::Parts weight = PlainLayout::parts_of(spec, operands.weight);
  const std::vector<float> codes = read(weight.codes.row(channel), spec.element, spec.k);
  const std::vector<float> scales =
      spec.scheme.weights
          ? read(weight.scales.row(channel), spec.scheme.weights->scale_type, scale_shape(spec)[1])
          : std::vector{1.0F};
  const std::int64_t group_size = spec.group_size();

  std::vector<double> sums(problem.rows.count);
  for (std::int64_t row = 0; row < problem.rows.count; ++row) {
    for (std::int64_t group = 0; group < std::ssize(scales); ++group) {
      const std::int64_t begin = group * group_size;
      const std::int64_t count = std::min(group_size, spec.k - begin);
      sums[row] += scales[group] * dot(inputs.subspan(row * spec.k + begin, count),
                                       std::span(codes).subspan(begin, count));
    }
    if (spec.scheme.activations) {
      sums[row] *= operands.input_scales.scales[row];
    }
    if (operands.bias != nullptr) {
      sums[row] += operands.bias[channel];
    }
  }
  return sums;
}

}  // namespace

void compute(const Matmul::Problem& problem, const Matmul::Operands& operands, int threads) {
  const std::int64_t rows = problem.rows.count;
  const std::int64_t k = problem.weight.k;
  std::vector<float> inputs(rows * k);
  for (std::int64_t row = 0; row < rows; ++row) {
    load_numbers(operands.input.values.row(row), problem.input,
                 std::span(inputs).subspan(row * k, k));
  }

  const bool gated = problem.epilogue.gated;
  const Workload columns = {
      .items = problem.output_columns(), .item_cost = rows * k, .threads = threads};
  parallel_for(columns, [&](std::int64_t column) {
    const std::vector<double> sums =
        channel_sums(problem, operands, inputs, gated ? 2 * column : column);
    const std::vector<double> factors =
        gated ? channel_sums(problem, operands, inputs, 2 * column + 1) : std::vector(rows, 1.0);
    for (std::int64_t row = 0; row < rows; ++row) {
      double value = activate(problem.epilogue.activation, sums[row]) * factors[row];
      if (operands.residual.data != nullptr) {
        value += load_number(operands.residual.row(row), problem.output, column);
      }
      store_number(operands.output.row(row), problem.output, column, static_cast<float>(value));
    }
  });
}

}  // namespace narrowgauge::reference
