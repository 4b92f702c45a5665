#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "formats/numbers.h"
#include "ops/trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Residual = CombineCase::Residual;
using Shared = CombineCase::Shared;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

std::vector<CombineCase> make_cases() {
  std::vector<CombineCase> cases;
  const auto add = [&](const std::string& label, CombineCase entry) {
    const Combine::Problem& problem = entry.problem;
    entry.name = case_name({label, concat(problem.tokens, "x", problem.slots, "x", problem.columns),
                            concat(problem.input, " to ", problem.output)});
    cases.push_back(entry);
  };
  for (const DType input : {f32, f16, bf16}) {
    for (const DType output : {f32, f16, bf16}) {
      add("everything", {"", {9, 3, 203, input, output}, Shared::gated, Residual::apart});
    }
    add("no_slots", {"", {9, 0, 203, f32, input}, Shared::plain, Residual::in_place});
    add("rows_alone",
        {"", {33, 2, 256, input, input}, Shared::none, Residual::none, Spacing::dense});
    add("unaligned",
        {"", {7, 4, 128, input, input}, Shared::plain, Residual::in_place, Spacing::unaligned});
  }
  for (Combine::Problem problem : {Combine::Problem{0, 2, 64},
                                   {3, 2, 0},
                                   {1, 1, 1},
                                   {1, 8, 7168},
                                   {2, 1024, 9},
                                   {5, 33, 70},
                                   {2, 2, 40001},
                                   {70001, 1, 3},
                                   {700, 6, 130}}) {
    problem.input = bf16;
    problem.output = bf16;
    add("sizes", {"", problem, Shared::gated, Residual::in_place});
  }
  add("reversed", {"", {6, 2, 72, f32, bf16}, Shared::none, Residual::apart, Spacing::reversed});
  return cases;
}

class CombineTrial : public Trial {
 public:
  explicit CombineTrial(const CombineCase& entry) : case_(entry) {
    const Combine::Problem& problem = entry.problem;
    const std::int64_t count = problem.tokens * problem.slots;
    Random random(1);
    slot_rows_ = random.permutation(count);
    weights_ = random.bells(count, 1 / Random::kBellLimit);
    std::vector<float> rows = random.bells(count * problem.columns);
    for (std::int64_t slot = 0; slot < count; ++slot) {
      // Token 2 has no slot in use.
      if (slot % 5 == 3 || slot / problem.slots == 2) {
        std::fill_n(rows.begin() + slot_rows_[slot] * problem.columns, problem.columns, kNan);
        slot_rows_[slot] = -1;
        weights_[slot] = kNan;
      }
    }
    rows_ = tensor_of(problem.input, {count, problem.columns}, rows);

    // Left in fp32, so that the kernel's is the only rounding to the output type.
    Rig rig(Device::reference());
    expected_ = combine(rig, f32);
  }

  [[nodiscard]] Outputs run(Rig& rig) const override { return combine(rig, case_.problem.output); }

  /// A few roundings for each term, none of which is beyond the limit of the bell.
  void check(const Outputs& outputs, Device /*device*/) const override {
    const auto terms = static_cast<double>(case_.problem.slots + 2);
    const double of_sum = 4 * terms * unit_roundoff(f32) * Random::kBellLimit;
    EXPECT_TRUE(all_near(outputs[0], expected_[0], [&](const Element& element) {
      return of_sum + rounding_error(case_.problem.output, std::abs(element.value) + of_sum);
    }));
  }

 private:
  [[nodiscard]] Outputs combine(Rig& rig, DType type) const {
    Combine::Problem problem = case_.problem;
    const Shape shape = {problem.tokens, problem.columns};
    Random random(2);
    const Tensor residual = convert(random.tensor(problem.output, shape), type);
    problem.output = type;

    const Placed output = case_.residual == Residual::in_place
                              ? rig.output(residual, case_.output)
                              : rig.output(type, shape, case_.output);
    Combine::Operands operands = {.rows = rig.input(rows_.value(), Spacing::padded),
                                  .slot_rows = rig.input(slot_rows_),
                                  .weights = rig.input(weights_),
                                  .output = output.matrix};
    if (case_.shared != Shared::none) {
      operands.shared = rig.input(random.tensor(problem.input, shape), Spacing::padded);
    }
    if (case_.shared == Shared::gated) {
      operands.shared_logits =
          rig.input(random.tensor(f32, {problem.tokens, 1}, 3), Spacing::unaligned);
    }
    if (case_.residual == Residual::in_place) {
      operands.residual = output.matrix;
    } else if (case_.residual == Residual::apart) {
      operands.residual = rig.input(residual, Spacing::unaligned);
    }
    rig.run<Combine>(problem, operands);
    return {Rig::read(output)};
  }

  const CombineCase& case_;
  std::optional<Tensor> rows_;
  std::vector<std::int32_t> slot_rows_;
  std::vector<float> weights_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<CombineTrial>("CombineCases", combine_cases());

}  // namespace

const std::vector<CombineCase>& combine_cases() {
  static const std::vector<CombineCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
