#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/prologue_data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using enum PrologueData::Result;
using Values = PrologueCase::Values;

constexpr float kFarMean = 1000;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Statistics and activations in fp32 move a value by a few roundings of the row's largest.
constexpr double kArithmetic = 0x1p-19;

/// How many values that may carry to the neighbouring number or code.
constexpr double kRare = 0.02;

void make_special(std::vector<float>& values, const Prologue::Problem& problem) {
  const std::int64_t columns = problem.input_columns();
  const auto row = [&](std::int64_t index) {
    return std::span(values).subspan(index * columns, columns);
  };
  // A norm's squares would leave the range of fp32, and these values that of fp16.
  const bool extremes = !problem.norm && problem.input != f16;
  for (std::int64_t column = 0; column < columns; ++column) {
    row(0)[column] = 0;
    row(1)[column] *= 1e-7F;
    // Halves, up to a largest value of 127, which makes the int8 multiplier exactly 1.
    row(4)[column] = static_cast<float>(254 - column) / 2;
    row(5)[column] *= extremes ? 0x1p-122F : 1;
    row(6)[column] *= extremes ? 0x1p110F : 1;
    row(7)[column] *= column < 128 ? 0 : 1;
  }
  row(2).back() = -30000;
  // One NaN or infinity would be all that a measurement shows.
  if (!problem.measures) {
    row(3)[columns / 2] = std::numeric_limits<float>::quiet_NaN();
    row(8)[columns / 3] = problem.norm ? 0 : -kInfinity;
  }
}

std::vector<float> input_values(const PrologueCase& entry) {
  const Shape shape = PrologueData::source_shape(entry.problem);
  std::vector<float> values = Random(1).activations(
      shape[0], shape[1], entry.values == Values::far_from_zero ? kFarMean : 0.25F);
  if (entry.values == Values::special_rows) {
    make_special(values, entry.problem);
  }
  return values;
}

double fraction_that_differs(const Tensor& a, const Tensor& b) {
  const std::vector<float> first = values_of(a);
  const std::vector<float> second = values_of(b);
  double count = 0;
  for (std::size_t i = 0; i < first.size(); ++i) {
    count += std::islessgreater(first[i], second[i]) ? 1 : 0;
  }
  return count / std::max(static_cast<double>(first.size()), 100.0);
}

class PrologueTrial : public Trial {
 public:
  explicit PrologueTrial(const PrologueCase& entry)
      : case_(entry),
        problem_(entry.problem),
        data_(entry.problem, input_values(entry), entry.variation),
        expected_(data_.expected()) {}

  [[nodiscard]] Outputs run(Rig& rig) const override {
    return data_.run(rig, case_.input, case_.output);
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[kResidualSum], expected_[kResidualSum])) << "residual sum";
    EXPECT_TRUE(all_equal(outputs[kZeros], expected_[kZeros])) << "zeros";
    if (problem_.sums) {
      check_sums(outputs[kSums]);
    }
    if (!is_exact()) {
      check_nearly(outputs);
      return;
    }
    EXPECT_TRUE(all_equal(outputs[kRows], expected_[kRows])) << "rows";
    for (const auto result : {kScales, kOuterScales, kLargest}) {
      EXPECT_TRUE(all_equal(outputs[result], expected_[result])) << "result " << int{result};
    }
  }

 private:
  /// Every other step is defined to the bit.
  [[nodiscard]] bool is_exact() const { return !problem_.norm && !problem_.gate; }

  void check_sums(const Tensor& sums) const {
    const std::vector<RowSize> sizes = row_sizes(data_.unquantized());
    const auto columns = static_cast<double>(problem_.columns);
    EXPECT_TRUE(all_near(sums, expected_[kSums], [&](const Element& sum) {
      const RowSize& size = sizes[sum.row];
      const double carried = is_exact() ? 0 : 4 * rounding_error(problem_.input, size.largest);
      return kArithmetic * size.euclidean * std::sqrt(columns) + carried +
             2 * rounding_error(sums.dtype(), sum.value);
    })) << "sums";
  }

  void check_nearly(const Outputs& outputs) const {
    const auto of_scale = [&](const Element& scale) {
      return scale.value * (2 * unit_roundoff(problem_.input) + kArithmetic);
    };
    EXPECT_TRUE(all_near(outputs[kOuterScales], expected_[kOuterScales], of_scale)) << "outer";
    EXPECT_TRUE(all_near(outputs[kLargest], expected_[kLargest], of_scale)) << "largest";
    const bool coarse_scales = bit_width(outputs[kScales].dtype()) == 8;
    if (coarse_scales) {
      EXPECT_TRUE(all_near(outputs[kScales], expected_[kScales], [&](const Element& scale) {
        return 2 * rounding_error(outputs[kScales].dtype(), scale.value);
      })) << "scales";
      EXPECT_LE(fraction_that_differs(outputs[kScales], expected_[kScales]), kRare);
    } else {
      EXPECT_TRUE(all_near(outputs[kScales], expected_[kScales], of_scale)) << "scales";
    }

    const std::vector<RowSize> sizes = row_sizes(expected_[kRows]);
    const double mean = case_.values == Values::far_from_zero ? kFarMean : 0;
    EXPECT_TRUE(all_near(outputs[kRows], expected_[kRows], [&](const Element& element) {
      const double step =
          problem_.output() == i8 ? 1 : 2 * rounding_error(problem_.output(), element.value);
      // The norm's result is rounded too, and may be larger than the sum.
      const double normed = std::abs(element.value) + Random::kBellLimit;
      const double carried =
          problem_.adds_after_norm ? 2 * rounding_error(problem_.input, normed) : 0;
      return step + carried + kArithmetic * (sizes[element.row].largest + mean);
    })) << "rows";
    if (problem_.output() != f32) {
      EXPECT_LE(fraction_that_differs(outputs[kRows], expected_[kRows]), kRare);
    }
  }

  const PrologueCase& case_;
  const Prologue::Problem& problem_;
  PrologueData data_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<PrologueTrial>("PrologueCases", prologue_cases());

}  // namespace
}  // namespace narrowgauge::test
