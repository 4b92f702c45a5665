#include <cmath>

#include "ops/attention_data.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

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

  void check(const Outputs& outputs, Device /*device*/) const override {
    const DType dtype = case_.problem.dtype;
    const Heads& heads = case_.problem.heads;
    // The fp32 error of a score is a relative error of its probability. That may then be rounded to
    // the type, in the sum and in its divisor.
    const double weights =
        0x1p-16 * case_.problem.score.scale * std::sqrt(static_cast<double>(heads.size)) +
        unit_roundoff(dtype);
    const auto output_tolerance = [&](const Element& element) {
      const double magnitude =
          magnitudes_[element.row * heads.query * heads.value_size() + element.column];
      return weights * magnitude + 2 * rounding_error(dtype, element.value) +
             0x1p-22 * Random::kBellLimit * case_.value_gain;
    };
    const auto log_sum_tolerance = [&](const Element& element) {
      return weights + 4 * rounding_error(DType::f32, element.value);
    };
    EXPECT_TRUE(all_near(outputs[0], expected_.output, output_tolerance)) << "output";
    EXPECT_TRUE(all_near(outputs[1], expected_.log_sums, log_sum_tolerance)) << "log sums";
  }

 private:
  const AttentionCase& case_;
  AttentionData data_;
  AttentionResults expected_;
  /// What the output would be if every value were its magnitude.
  std::vector<float> magnitudes_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<AttentionTrial>("AttentionCases", attention_cases());

}  // namespace
}  // namespace narrowgauge::test
