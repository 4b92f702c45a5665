#include "ops/prologue_data.h"

#include <algorithm>
#include <cmath>

namespace narrowgauge::test {

PrologueData::PrologueData(const Prologue::Problem& problem, const std::vector<float>& values,
                           bool norm_bias)
    : problem_(problem),
      values_(tensor_of(problem.input, {source_rows(problem.rows), problem.columns}, values)) {
  Random random(11);
  if (problem.rows.gathered) {
    gather_ = random.indices(problem.rows.count, source_rows(problem.rows));
  }
  if (problem.norm) {
    norm_weight_.resize(problem.columns);
    std::ranges::generate(norm_weight_, [&] { return random.uniform(0.5F, 1.5F); });
  }
  if (norm_bias) {
    norm_bias_ = random.bells(problem.columns, 0.3F);
  }
}

Input PrologueData::place(Rig& rig, Spacing spacing) const {
  return {.values = rig.input(values_, spacing),
          .gather = rig.input(gather_),
          .norm_weight = rig.input(norm_weight_),
          .norm_bias = rig.input(norm_bias_)};
}

Outputs PrologueData::run(Rig& rig, Spacing input, Spacing output) const {
  const Placed rows =
      rig.output(problem_.output(), {problem_.rows.count, problem_.columns}, output);
  if (!problem_.quantization) {
    rig.run<Prologue>(problem_, {.input = place(rig, input), .output = rows.matrix});
    return {Rig::read(rows)};
  }
  const Placed scales = rig.output(DType::f32, {problem_.rows.count, 1});
  rig.run<Prologue>(
      problem_,
      {.input = place(rig, input), .output = rows.matrix, .scales = scales.matrix.row<float>(0)});
  return {Rig::read(rows), Rig::read(scales)};
}

Outputs PrologueData::expected() const {
  Rig rig(Device::reference());
  return run(rig, Spacing::dense, Spacing::dense);
}

std::vector<RowSize> row_sizes(const Tensor& matrix) {
  std::vector<RowSize> sizes(rows_of(matrix));
  for (std::int64_t row = 0; row < std::ssize(sizes); ++row) {
    double squares = 0;
    for (const double value : values_of(matrix.slice(0, row, row + 1))) {
      squares += value * value;
      sizes[row].largest = std::max(sizes[row].largest, std::abs(value));
    }
    sizes[row].euclidean = std::sqrt(squares);
  }
  return sizes;
}

}  // namespace narrowgauge::test
