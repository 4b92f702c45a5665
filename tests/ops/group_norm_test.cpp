#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;

struct Sizes {
  std::vector<std::int32_t> lengths;
  std::int64_t groups = 1;
  std::int64_t group_columns = 1;
};

GroupNormCase make_case(const std::string& label, const Sizes& sizes, DType dtype) {
  std::vector<std::int32_t> first_token = {0};
  for (const std::int32_t length : sizes.lengths) {
    first_token.push_back(first_token.back() + length);
  }
  const BatchShape batch = {.sequences = std::ssize(sizes.lengths),
                            .tokens = first_token.back(),
                            .max_new_tokens = std::ranges::max(sizes.lengths)};
  return {.name = case_name({label, concat(sizes.groups, "x", sizes.group_columns, " ", dtype)}),
          .problem = {.batch = batch,
                      .groups = sizes.groups,
                      .group_columns = sizes.group_columns,
                      .dtype = dtype},
          .first_token = first_token};
}

std::vector<GroupNormCase> make_cases() {
  std::vector<GroupNormCase> cases;
  for (const DType dtype : {f32, f16, bf16}) {
    cases.push_back(make_case("ragged", {{7, 0, 150, 1}, 4, 10}, dtype));
    cases.push_back(make_case("unaligned", {{33, 2}, 3, 37}, dtype));
    cases.back().spacing = Spacing::unaligned;
  }
  cases.push_back(make_case("one channel", {{9, 30}, 5, 1}, f32));
  cases.push_back(make_case("long", {{4099}, 2, 16}, f32));
  cases.push_back(make_case("empty", {{0}, 2, 16}, f32));
  return cases;
}

class GroupNormTrial : public Trial {
 public:
  explicit GroupNormTrial(const GroupNormCase& entry) : case_(entry) {
    Rig rig(Device::reference());
    expected_ = run(rig);
  }

  [[nodiscard]] Outputs run(Rig& rig) const final {
    const GroupNorm::Problem& problem = case_.problem;
    const Shape shape = {problem.batch.tokens, problem.columns()};
    Random random(1);
    const std::vector<float> values = random.activations(shape[0], shape[1], /*mean=*/2);
    const Placed output = rig.output(problem.dtype, shape, case_.spacing);
    rig.run<GroupNorm>(problem,
                       {.first_token = rig.input(case_.first_token),
                        .input = rig.input(tensor_of(problem.dtype, shape, values), case_.spacing),
                        .weight = rig.input(random.bells(problem.columns())),
                        .bias = rig.input(random.bells(problem.columns())),
                        .output = output.matrix});
    return {Rig::read(output)};
  }

  /// The sums are off by a few roundings, which the weight multiplies. Both sides then round.
  void check(const Outputs& outputs, Device /*device*/) const override {
    const double of_sums = 16 * unit_roundoff(f32) * Random::kBellLimit;
    EXPECT_TRUE(all_near(outputs[0], expected_[0], [&](const Element& expected) {
      return of_sums * (1 + std::abs(expected.value)) +
             2 * rounding_error(case_.problem.dtype, expected.value);
    }));
  }

 private:
  const GroupNormCase& case_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<GroupNormTrial>("GroupNormCases", group_norm_cases());

}  // namespace

const std::vector<GroupNormCase>& group_norm_cases() {
  static const std::vector<GroupNormCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
