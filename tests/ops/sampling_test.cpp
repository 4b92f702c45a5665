#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using Values = SamplingCase::Values;

void add_cases(std::vector<SamplingCase>& cases, const std::string& rule,
               const Sampling::Problem& base) {
  const auto add = [&](const std::string& label, std::int64_t rows,
                       std::int64_t vocabulary) -> SamplingCase& {
    Sampling::Problem problem = base;
    problem.rows = rows;
    problem.vocabulary = vocabulary;
    return cases.emplace_back(SamplingCase{
        .name = case_name({rule, label, concat(rows, "x", vocabulary)}), .problem = problem});
  };
  add("", 0, 10);
  add("", 2, 1);
  add("", 200, 7);
  add("", 1, 128256);
  add("", 5, 50257);
  add("unaligned", 40, 1000).spacing = Spacing::unaligned;
  add("ties", 40, 3001).values = Values::ties;
  add("non_finite", 20, 3001).values = Values::non_finite;
}

std::vector<SamplingCase> make_cases() {
  std::vector<SamplingCase> cases;
  add_cases(cases, "greedy", {});
  add_cases(cases, "temperature", {.temperature = 0.8F});
  add_cases(cases, "cold", {.temperature = 1e-30F, .top_p = 0.9F});
  // A logit divided by either of these overflows.
  add_cases(cases, "colder", {.temperature = 1e-37F});
  add_cases(cases, "coldest",
            {.temperature = std::numeric_limits<float>::denorm_min(), .top_k = 40, .top_p = 0.9F});
  add_cases(cases, "top_1", {.temperature = 1, .top_k = 1});
  add_cases(cases, "top_k", {.temperature = 5, .top_k = 40});
  add_cases(cases, "top_p", {.temperature = 1.3F, .top_p = 0.6F});
  add_cases(cases, "tiny_top_p", {.temperature = 1, .top_p = 1e-6F});
  add_cases(cases, "top_k_and_p", {.temperature = 2, .top_k = 2500, .top_p = 0.5F});
  return cases;
}

Tensor make_logits(const SamplingCase& entry) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Sampling::Problem& problem = entry.problem;
  Random random(1);
  std::vector<float> logits = random.bells(problem.rows * problem.vocabulary, 3);
  for (std::int64_t i = 0; i < std::ssize(logits); ++i) {
    const std::int64_t row = i / problem.vocabulary;
    // Some rows are wholly negative, and some cross zero near their top.
    logits[i] -= static_cast<float>(row % 3) * 8;
    if (entry.values == Values::ties) {
      logits[i] = std::round(logits[i]);
    } else if (entry.values == Values::non_finite && (row < 2 || random.below(3) == 0)) {
      logits[i] =
          row == 0 || random.below(2) == 0 ? std::numeric_limits<float>::quiet_NaN() : -kInfinity;
    }
  }
  if (entry.values == Values::non_finite) {
    logits[2 * problem.vocabulary + 1500] = kInfinity;
    logits[2 * problem.vocabulary + 2900] = kInfinity;
  }
  return tensor_of(DType::f32, {problem.rows, problem.vocabulary}, logits);
}

class SamplingTrial : public Trial {
 public:
  explicit SamplingTrial(const SamplingCase& entry) : case_(entry), logits_(make_logits(entry)) {
    Rig rig(Device::reference());
    expected_ = run(rig);
  }

  [[nodiscard]] Outputs run(Rig& rig) const final {
    const Placed tokens = rig.output(DType::i32, {case_.problem.rows, 1});
    rig.run<Sampling>(case_.problem, {.logits = rig.input(logits_, case_.spacing),
                                      .seed = 0xFEDC'BA98'7654'3210,
                                      .draw = 0x1'0000'0005,
                                      .tokens = tokens.matrix.row<std::int32_t>(0)});
    return {Rig::read(tokens)};
  }

  /// The noise is defined to the bit, so only a near tie, about one row in a million, could part a
  /// kernel from the reference.
  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[0], expected_[0]));
    if (case_.values == Values::non_finite) {
      // One row is all NaN, one mixes that with minus infinity, and one reaches plus infinity.
      EXPECT_EQ(values_of(outputs[0].slice(0, 0, 3)), (std::vector<float>{-1, -1, 1500}));
    }
  }

 private:
  const SamplingCase& case_;
  Tensor logits_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<SamplingTrial>("SamplingCases", sampling_cases());

}  // namespace

const std::vector<SamplingCase>& sampling_cases() {
  static const std::vector<SamplingCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
