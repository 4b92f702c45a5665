#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/tile.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// The grid of one group, for a vector of channels.
class Levels {
 public:
  template <class Problem>
  HWY_INLINE Levels(const Problem& problem, const WeightGrid& grid, std::int64_t input,
                    std::int64_t channel)
      : codes_(code_set_of(problem.element)),
        step_(row_of(grid.steps, input / problem.group_size, problem.channels).load(channel)),
        offset_(row_of(grid.offsets, input / problem.group_size, problem.channels).load(channel)) {}

  [[nodiscard]] HWY_INLINE Floats code_of(Floats values) const {
    const Floats held =
        hn::Clamp((values - offset_) / step_, splat(codes_.lowest), splat(codes_.highest));
    const Floats binade = hn::Max(hn::Abs(held), splat(codes_.flat)) & splat(kInfinity);
    const Floats carrier = binade * splat(codes_.carrier);
    return held + carrier - carrier;
  }

  [[nodiscard]] HWY_INLINE Floats value_of(Floats codes) const {
    return hn::MulAdd(codes, step_, offset_);
  }

 private:
  CodeSet codes_;
  Floats step_;
  Floats offset_;
};

/// A thread rounds one run of a strip of channels into its cache, and weighs the errors there.
class ScoredStrips final : public Kernel<ScoreRounding> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.strips"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const std::int64_t strips = ceil_div(problem.channels, kStripLanes);
    const std::int64_t span = problem.span();
    parallel_stream(execution.hardware.processors, problem.runs() * strips, [&](std::int64_t task) {
      const std::int64_t first = task / strips * span;
      const Run run = {.index = task / strips,
                       .first = first,
                       .count = std::min(span, problem.inputs - first),
                       .channel = task % strips * kStripLanes};
      score(problem, operands, run);
    });
  }

 private:
  static constexpr std::int64_t kWidth = ScoreRounding::kMetricWidth;
  using Errors = std::array<std::array<float, kStripLanes>, kWidth>;

  struct Run {
    std::int64_t index = 0;
    std::int64_t first = 0;
    std::int64_t count = 0;
    std::int64_t channel = 0;
  };

  static void score(const Problem& problem, const Operands& operands, const Run& run) {
    const std::int64_t lanes = std::min(kStripLanes, problem.channels - run.channel);
    alignas(kCacheLine) Errors errors;
    if (lanes < kStripLanes) {
      errors = {};
    }
    for (std::int64_t lane = 0; lane < lanes; lane += kLanes) {
      const Levels levels(problem, operands.grid, run.first, run.channel + lane);
      for (std::int64_t i = 0; i < run.count; ++i) {
        const Floats weights =
            row_of(operands.weights, run.first + i, problem.channels).load(run.channel + lane);
        store(weights - levels.value_of(levels.code_of(weights)), &errors[i][lane]);
      }
    }
    const float* metric = operands.metric + run.first * problem.metric_width();
    const Strip<float> scores = problem.correlated
                                    ? quadratic_form(errors, metric + run.first % kWidth, run.count)
                                    : weighted_squares(errors, metric, run.count);
    const auto output = row_of(operands.scores, run.index, problem.channels);
    for (std::int64_t lane = 0; lane < lanes; lane += kLanes) {
      output.store(run.channel + lane, scores[lane / kLanes]);
    }
  }

  HWY_INLINE static Strip<float> weighted_squares(const Errors& errors, const float* metric,
                                                  std::int64_t count) {
    Strip<float> sums = splat_strip(0.0F);
    for (std::int64_t i = 0; i < count; ++i) {
      const Strip<float> error = load_strip(errors[i].data());
      sums = multiply_add(times(error, error), splat_strip(metric[i]), sums);
    }
    return sums;
  }

  HWY_INLINE static Strip<float> quadratic_form(const Errors& errors, const float* metric,
                                                std::int64_t count) {
    Strip<float> sums = splat_strip(0.0F);
    const StripProduct<float> product = {.rows = count,
                                         .steps = count,
                                         .left = metric,
                                         .left_row_stride = kWidth,
                                         .right = errors[0].data()};
    multiply(product, [&](std::int64_t i, const Strip<float>& weighed) {
      sums = multiply_add(weighed, load_strip(errors[i].data()), sums);
    });
    return sums;
  }
};

/// Channels are independent, so a thread takes a vector of them through all the inputs.
class RoundedVectors final : public Kernel<RoundInputs> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.channels"; }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    parallel_stream(execution.hardware.processors, ceil_div(problem.channels, kLanes),
                    [&](std::int64_t vector) { round(problem, operands, vector * kLanes); });
  }

 private:
  static void round(const Problem& problem, const Operands& operands, std::int64_t channel) {
    std::array<Floats, RoundInputs::kMaxCount> carried;
    for (std::int64_t i = 0; i < problem.count; ++i) {
      carried[i] = row_of(operands.errors, i, problem.channels).load(channel);
    }
    for (std::int64_t i = problem.count - 1; i >= 0; --i) {
      const std::int64_t input = operands.inputs[i];
      const Levels levels(problem, operands.grid, input, channel);
      const auto row = row_of(operands.weights, input, problem.channels);
      const Floats weights = row.load(channel);
      const Floats codes = levels.code_of(weights + carried[i]);
      const Floats errors = weights - levels.value_of(codes);
      row.store(channel, codes);
      row_of(operands.errors, i, problem.channels).store(channel, errors);

      const auto* feedback = operands.feedback.row<const float>(i);
      for (std::int64_t j = i - 1; j >= 0; --j) {
        carried[j] = hn::MulAdd(splat(feedback[j]), errors, carried[j]);
      }
    }
  }
};

}  // namespace

const Kernel<ScoreRounding>& score_rounding() {
  static const ScoredStrips kernel;
  return kernel;
}

const Kernel<RoundInputs>& round_inputs() {
  static const RoundedVectors kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
