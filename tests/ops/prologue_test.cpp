#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/check.h"
#include "ops/prologue_data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Values = PrologueCase::Values;

constexpr float kFarMean = 1000;

void add_cases(std::vector<PrologueCase>& cases, const std::string& steps,
               const Prologue::Problem& base) {
  const auto add = [&](const std::string& label, Rows rows, std::int64_t columns) -> PrologueCase& {
    Prologue::Problem problem = base;
    problem.rows = rows;
    problem.columns = columns;
    return cases.emplace_back(PrologueCase{
        .name = case_name({steps, label, concat(rows.count, "x", columns), concat(base.input)}),
        .problem = problem,
        .norm_bias = base.norm && columns % 2 == 1});
  };
  add("", {.count = 33}, 576);
  add("padded", {.count = 5}, 1003).input = Spacing::padded;
  add("special", {.count = 6}, 300).values = Values::special_rows;
  if (base.input == f32 && base.norm && !base.quantization) {
    add("far_from_zero", {.count = 4}, 768).values = Values::far_from_zero;
  }
  if (base.input != bf16) {
    return;
  }
  add("", {.count = 0}, 64);
  add("", {.count = 1}, 1);
  add("", {.count = 300}, 7).output = Spacing::dense;
  add("", {.count = 3}, 4096);
  add("", {.count = 2}, 70001);
  add("gathered", {.count = 9, .gathered = true}, 136);
  add("reversed", {.count = 4}, 136).input = Spacing::reversed;
  PrologueCase& unaligned = add("unaligned", {.count = 7}, 256);
  unaligned.input = Spacing::unaligned;
  unaligned.output = Spacing::unaligned;
}

std::vector<PrologueCase> make_cases() {
  const Norm rms = {.kind = Norm::Kind::rms};
  const Norm layer = {.kind = Norm::Kind::layer, .epsilon = 1e-2F};
  const Quantization int8 = {.element = i8};
  const Quantization fp8 = {.element = e4m3};
  std::vector<PrologueCase> cases;
  for (const DType type : {f32, f16, bf16}) {
    add_cases(cases, "copy", {.rows = {}, .input = type});
    add_cases(cases, "rms", {.rows = {}, .input = type, .norm = rms});
    add_cases(cases, "layer", {.rows = {}, .input = type, .norm = layer});
    add_cases(cases, "int8", {.rows = {}, .input = type, .quantization = int8});
    add_cases(cases, "fp8", {.rows = {}, .input = type, .quantization = fp8});
    add_cases(cases, "rms_int8", {.rows = {}, .input = type, .norm = rms, .quantization = int8});
    add_cases(cases, "layer_fp8", {.rows = {}, .input = type, .norm = layer, .quantization = fp8});
  }
  return cases;
}

std::vector<float> input_values(const PrologueCase& entry) {
  const std::int64_t columns = entry.problem.columns;
  std::vector<float> values =
      Random(1).activations(PrologueData::source_rows(entry.problem.rows), columns,
                            entry.values == Values::far_from_zero ? kFarMean : 0.25F);
  if (entry.values == Values::special_rows) {
    for (std::int64_t column = 0; column < columns; ++column) {
      values[column] = 0;
      values[columns + column] *= 1e-7F;
      // Halves, up to a largest value of 127, which makes the int8 multiplier exactly 1.
      values[4 * columns + column] = static_cast<float>(254 - column) / 2;
    }
    values[3 * columns - 1] = -30000;
    values[3 * columns + columns / 2] = std::numeric_limits<float>::quiet_NaN();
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
        data_(entry.problem, input_values(entry), entry.norm_bias),
        expected_(data_.expected()) {}

  [[nodiscard]] Outputs run(Rig& rig) const override {
    return data_.run(rig, case_.input, case_.output);
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    if (case_.problem.norm) {
      check_normalised(outputs);
      return;
    }
    // Without a norm, every step is defined to the bit.
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_TRUE(all_equal(outputs[i], expected_[i])) << (i == 0 ? "rows" : "scales");
    }
  }

 private:
  /// Statistics in fp32 move a value by a few roundings of the row's largest, which now and then
  /// carries it to the neighbouring number or code.
  void check_normalised(const Outputs& outputs) const {
    constexpr double kStatistics = 0x1p-19;
    const Prologue::Problem& problem = case_.problem;
    const std::vector<RowSize> sizes = row_sizes(expected_[0]);
    const double mean = case_.values == Values::far_from_zero ? kFarMean : 0;
    EXPECT_TRUE(all_near(outputs[0], expected_[0], [&](const Element& element) {
      const double step =
          problem.output() == i8 ? 1 : 2 * rounding_error(problem.output(), element.value);
      return step + kStatistics * (sizes[element.row].largest + mean);
    }));
    if (problem.output() != f32) {
      EXPECT_LE(fraction_that_differs(outputs[0], expected_[0]), 0.02);
    }
    if (problem.quantization) {
      EXPECT_TRUE(all_near(outputs[1], expected_[1], [&](const Element& scale) {
        return scale.value * (2 * unit_roundoff(problem.input) + kStatistics);
      })) << "scales";
    }
  }

  const PrologueCase& case_;
  PrologueData data_;
  Outputs expected_;
};

[[maybe_unused]] const bool kRegistered =
    register_table<PrologueTrial>("PrologueCases", prologue_cases());

}  // namespace

const std::vector<PrologueCase>& prologue_cases() {
  static const std::vector<PrologueCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
