#include <algorithm>

#include "backends/reference/kernels.h"

namespace narrowgauge::reference {
namespace {

/// The grid of one group of one channel.
class Levels {
 public:
  Levels(const WeightGrid& grid, DType element, std::int64_t group, std::int64_t channel)
      : element_(element),
        step_(grid.steps.row<float>(group)[channel]),
        offset_(grid.offsets.row<float>(group)[channel]) {}

  [[nodiscard]] float code_of(float value) const {
    return round_to(element_, (value - offset_) / step_);
  }
  [[nodiscard]] double value_of(float code) const { return double{code} * step_ + offset_; }

 private:
  DType element_;
  float step_;
  float offset_;
};

double score_of(const ScoreRounding::Problem& problem, const ScoreRounding::Operands& operands,
                std::int64_t run, std::int64_t channel) {
  const std::int64_t first = run * problem.span();
  const Levels levels(operands.grid, problem.element, first / problem.group_size, channel);
  std::vector<double> errors(std::min(problem.span(), problem.inputs - first));
  for (std::int64_t input = first; double& error : errors) {
    const float weight = operands.weights.row<float>(input++)[channel];
    error = weight - levels.value_of(levels.code_of(weight));
  }

  const std::int64_t width = problem.metric_width();
  double score = 0;
  for (std::int64_t i = 0; i < std::ssize(errors); ++i) {
    const float* metric = operands.metric + (first + i) * width + first % width;
    score += errors[i] * (problem.correlated ? dot(errors, metric) : errors[i] * *metric);
  }
  return score;
}

}  // namespace

void compute(const ScoreRounding::Problem& problem, const ScoreRounding::Operands& operands,
             int /*threads*/) {
  for (std::int64_t run = 0; run < problem.runs(); ++run) {
    for (std::int64_t channel = 0; channel < problem.channels; ++channel) {
      operands.scores.row<float>(run)[channel] =
          static_cast<float>(score_of(problem, operands, run, channel));
    }
  }
}

void compute(const RoundInputs::Problem& problem, const RoundInputs::Operands& operands,
             int /*threads*/) {
  for (std::int64_t channel = 0; channel < problem.channels; ++channel) {
    for (std::int64_t j = problem.count - 1; j >= 0; --j) {
      const std::int64_t input = operands.inputs[j];
      float& weight = operands.weights.row<float>(input)[channel];
      float& error = operands.errors.row<float>(j)[channel];
      double target = double{weight} + error;
      for (std::int64_t i = j + 1; i < problem.count; ++i) {
        target +=
            double{operands.feedback.row<float>(i)[j]} * operands.errors.row<float>(i)[channel];
      }
      const Levels levels(operands.grid, problem.element, input / problem.group_size, channel);
      const float code = levels.code_of(static_cast<float>(target));
      error = static_cast<float>(weight - levels.value_of(code));
      weight = code;
    }
  }
}

}  // namespace narrowgauge::reference
