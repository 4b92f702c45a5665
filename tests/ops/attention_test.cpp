#include <cmath>
#include <numeric>

#include "ops/attention_data.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using Problem = Attend::Problem;

struct Errors {
  /// Both are relative.
  double weights = 0;
  double divisor = 0;
  /// Of an output, in deviations of the values.
  double underflow = 0;
};

double fp32_score_error(const Problem& problem) {
  return 0x1p-16 * problem.score.scale * std::sqrt(static_cast<double>(problem.heads.size));
}

/// The fp32 error of a score is a relative error of its probability. That may then be rounded to
/// the type, in the sum and in its divisor.
Errors exact_errors(const Problem& problem) {
  const double weights = fp32_score_error(problem) + unit_roundoff(problem.dtype);
  return {.weights = weights, .divisor = weights, .underflow = 0x1p-22 * Random::kBellLimit};
}

/// The queries of these cases lose nothing. A score loses what the tensor cores cut off.
/// A weight is rounded to four bits, but not in the divisor, or else to a multiple of 2^-9 where
/// the largest counts as 256. No code stands for more than 8 deviations.
Errors errors_in_e4m3(const Problem& problem, double score_error) {
  const double scores = score_error + fp32_score_error(problem);
  const auto keys = static_cast<double>(problem.max_seen_keys());
  return {.weights = 0x1p-4 + 2 * scores, .divisor = scores, .underflow = keys * 0x1p-10 / 256 * 8};
}

/// The tolerance of each element in e4m3 would pass an output that is 2% too large throughout.
/// Errors of rounding cancel over this many, so that the whole output's gain shows it.
constexpr std::int64_t kElementsForGain = 100'000;
constexpr double kGainTolerance = 0.01;

double gain_of(const Tensor& actual, const Tensor& expected) {
  const std::vector<float> reference = values_of(expected);
  const auto product_with = [&reference](const std::vector<float>& values) {
    return std::inner_product(values.begin(), values.end(), reference.begin(), 0.0);
  };
  return product_with(values_of(actual)) / product_with(reference);
}

class AttentionTrial : public Trial {
 public:
  explicit AttentionTrial(const AttentionCase& entry)
      : case_(entry),
        data_(entry),
        expected_(data_.run_plain()),
        magnitudes_(values_of(data_.run_plain_on_magnitudes().output)) {}

  [[nodiscard]] Outputs run(Rig& rig) const override {
    const AttentionResults results = data_.run(rig);
    return {results.output, results.log_sums};
  }

  void check(const Outputs& outputs, Device device) const override {
    const Problem& problem = case_.problem;
    const bool rounds = problem.may_round_to_e4m3() && !device.is_host();
    const Errors errors =
        rounds ? errors_in_e4m3(problem, data_.score_error_in_e4m3()) : exact_errors(problem);
    const auto log_sum_tolerance = [&](const Element& element) {
      return errors.divisor + 4 * rounding_error(DType::f32, element.value);
    };
    EXPECT_TRUE(is_near(outputs[0], errors)) << "output";
    EXPECT_TRUE(all_near(outputs[1], expected_.log_sums, log_sum_tolerance)) << "log sums";
    if (problem.may_round_to_e4m3() && outputs[0].elements() >= kElementsForGain) {
      EXPECT_NEAR(gain_of(outputs[0], expected_.output), 1, kGainTolerance);
    }
  }

  [[nodiscard]] testing::AssertionResult is_near(const Tensor& output, const Errors& errors) const {
    const Heads& heads = case_.problem.heads;
    return all_near(output, expected_.output, [&](const Element& element) {
      const double magnitude =
          magnitudes_[element.row * heads.query * heads.value_size() + element.column];
      return errors.weights * magnitude + 2 * rounding_error(case_.problem.dtype, element.value) +
             errors.underflow * case_.value_gain;
    });
  }

  [[nodiscard]] const AttentionData& data() const { return data_; }

 private:
  const AttentionCase& case_;
  AttentionData data_;
  AttentionResults expected_;
  /// What the output would be if every value were its magnitude.
  std::vector<float> magnitudes_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<AttentionTrial>("AttentionCases", attention_cases());

struct Exchange {
  std::int64_t row_bit = 0;
  std::int64_t column_bit = 0;
};

/// Rows, or columns, whose numbers differ in that bit change places.
Tensor exchanged(const Tensor& matrix, Exchange exchange) {
  const std::vector<float> before = values_of(matrix);
  const std::int64_t columns = columns_of(matrix);
  std::vector<float> after(before.size());
  for (std::int64_t i = 0; i < std::ssize(after); ++i) {
    const std::int64_t row = (i / columns) ^ exchange.row_bit;
    after[i] = before[row * columns + ((i % columns) ^ exchange.column_bit)];
  }
  return tensor_of(matrix.dtype(), matrix.shape(), after);
}

TEST(AttentionInE4m3, HasNoToleranceForKeysOrChannelsOutOfOrder) {
  // The page is full, so that no NaN gives an exchange away.
  const std::vector<Sequence> sequences = {{.cached = 120, .added = 8}};
  const AttentionCase entry = {.name = {},
                               .problem = {.batch = shape_of(sequences),
                                           .heads = {.query = 2, .key_value = 1, .size = 128},
                                           .dtype = DType::bf16,
                                           .cache = {.page_tokens = 128, .codes = DType::e4m3},
                                           .score = {.scale = 1 / std::sqrt(128.0F)},
                                           .math = Math::fast},
                               .sequences = sequences};
  const AttentionTrial trial(entry);
  const Errors errors = errors_in_e4m3(entry.problem, trial.data().score_error_in_e4m3());
  const auto passes = [&](Exchange of_keys, Exchange of_values) {
    const AttentionResults results = trial.data().run_plain_after([&](AttentionInputs& inputs) {
      inputs.keys.rows = exchanged(inputs.keys.rows, of_keys);
      inputs.values.rows = exchanged(inputs.values.rows, of_values);
    });
    return trial.is_near(results.output, errors);
  };

  EXPECT_TRUE(passes({}, {}));
  for (std::int64_t bit = 1; bit < 128; bit *= 2) {
    SCOPED_TRACE(bit);
    EXPECT_FALSE(passes({.column_bit = bit}, {}));
    EXPECT_FALSE(passes({}, {.row_bit = bit}));
    EXPECT_FALSE(passes({}, {.column_bit = bit}));
  }
}

}  // namespace
}  // namespace narrowgauge::test
