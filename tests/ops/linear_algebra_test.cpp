#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/plain_trial.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum DType;

class MeasureTrial final : public PlainTrial<MeasureColumns> {
 public:
  using PlainTrial::PlainTrial;

  /// The second call adds to the first. Values lie to one side of zero in most columns.
  [[nodiscard]] Outputs run(Rig& rig) const override {
    constexpr float kFar = std::numeric_limits<float>::max();
    std::vector<float> start(2 * problem_.columns, 0);
    start.insert(start.end(), problem_.columns, kFar);
    start.insert(start.end(), problem_.columns, -kFar);
    const Placed measures = rig.output(tensor_of(f32, {4, problem_.columns}, start), spacing_);
    Random random(1);
    for (const float mean : {3.0F, 2.0F}) {
      const Tensor input = tensor_of(problem_.dtype, {problem_.rows, problem_.columns},
                                     random.activations(problem_.rows, problem_.columns, mean));
      rig.run<MeasureColumns>(problem_,
                              {.input = rig.input(input, spacing_), .measures = measures.matrix});
    }
    return {Rig::read(measures)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    const double roundings = 4 + 2 * std::sqrt(problem_.rows);
    EXPECT_TRUE(all_near(outputs[0], expected()[0], [&](const Element& element) {
      const bool is_sum = element.row < MeasureColumns::kLeast;
      return is_sum ? roundings * unit_roundoff(f32) * element.value : 0;
    }));
  }
};

class ProductTrial final : public PlainTrial<AddProducts> {
 public:
  using PlainTrial::PlainTrial;

  [[nodiscard]] Outputs run(Rig& rig) const override {
    Random random(2);
    const Tensor left = random.tensor(problem_.dtype, {problem_.depth, problem_.rows});
    const Tensor right = random.tensor(problem_.dtype, {problem_.depth, problem_.columns});
    const Placed sums = rig.output(random.tensor(f32, {problem_.rows, problem_.columns}), spacing_);
    rig.run<AddProducts>(problem_, {.left = rig.input(left, spacing_),
                                    .right = rig.input(right, spacing_),
                                    .sums = sums.matrix});
    return {Rig::read(sums)};
  }

  /// A partial sum is of the order of √depth, and `depth` roundings of it add up at random.
  void check(const Outputs& outputs, Device /*device*/) const override {
    const double bound = 16 * unit_roundoff(f32) * static_cast<double>(problem_.depth + 1);
    EXPECT_TRUE(all_near(outputs[0], expected()[0], [&](const Element& element) {
      return problem_.upper && element.column < element.row ? 0 : bound;
    }));
  }
};

/// `values`, with NaN below the diagonal, where nothing may be read.
Tensor upper_triangle(std::vector<float> values, std::int64_t size) {
  for (std::int64_t row = 0; row < size; ++row) {
    std::fill_n(&values[row * size], row, std::numeric_limits<float>::quiet_NaN());
  }
  return tensor_of(f32, {size, size}, values);
}

class GatherTrial final : public PlainTrial<GatherSymmetric> {
 public:
  using PlainTrial::PlainTrial;

  [[nodiscard]] Outputs run(Rig& rig) const override {
    const std::int64_t size = problem_.size;
    Random random(3);
    const Tensor upper = upper_triangle(random.bells(size * size), size);
    const Placed output = rig.output(f32, {size, problem_.width}, spacing_);
    rig.run<GatherSymmetric>(problem_, {.upper = rig.input(upper, spacing_),
                                        .order = rig.input(random.permutation(size)),
                                        .factors = rig.input(random.bells(size)),
                                        .output = output.matrix});
    return {Rig::read(output)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[0], expected()[0]));
  }
};

class FactorTrial final : public PlainTrial<FactorRows> {
 public:
  using PlainTrial::PlainTrial;

  /// The diagonal outweighs the rest of its block, so the problem is well conditioned.
  [[nodiscard]] Outputs run(Rig& rig) const override {
    const std::int64_t size = problem_.size;
    Random random(4);
    std::vector<float> values = random.bells(size * size);
    for (std::int64_t row = 0; row < size; ++row) {
      values[row * size + row] = random.uniform(20, 40);
    }
    const Placed matrix = rig.output(upper_triangle(values, size), spacing_);
    const Placed pivots = rig.output(f32, {1, problem_.rows});
    rig.run<FactorRows>(problem_, {.matrix = matrix.matrix, .pivots = pivots.matrix.row<float>(0)});
    return {Rig::read(matrix), Rig::read(pivots)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    for (std::size_t output = 0; output < outputs.size(); ++output) {
      EXPECT_TRUE(all_near(outputs[output], expected()[output], [](const Element& element) {
        return 16 * unit_roundoff(f32) * (1 + std::abs(element.value));
      }));
    }
  }
};

std::vector<PlainCase<MeasureColumns>> make_measure_cases() {
  std::vector<PlainCase<MeasureColumns>> cases;
  for (const DType dtype : {f32, f16, bf16}) {
    cases.push_back({case_name({"aligned", concat(dtype)}), {300, 256, dtype}});
    cases.push_back({case_name({"odd", concat(dtype)}), {67, 139, dtype}, Spacing::unaligned});
  }
  cases.push_back({"one_value", {1, 1}});
  return cases;
}

std::vector<PlainCase<AddProducts>> make_product_cases() {
  std::vector<PlainCase<AddProducts>> cases;
  const auto add = [&](const char* label, const AddProducts::Problem& problem, Spacing spacing) {
    cases.push_back({case_name({label, concat(problem.dtype)}), problem, spacing});
  };
  for (const DType dtype : {f32, f16, bf16}) {
    add("upper", {.rows = 270, .columns = 270, .depth = 300, .dtype = dtype, .upper = true},
        Spacing::padded);
    add("odd", {.rows = 131, .columns = 259, .depth = 45, .dtype = dtype}, Spacing::unaligned);
    add("one value", {.rows = 1, .columns = 1, .depth = 1, .dtype = dtype}, Spacing::dense);
  }
  add("whole tiles", {.rows = 128, .columns = 256, .depth = 512, .dtype = bf16}, Spacing::dense);
  add("panel", {.rows = 32, .columns = 333, .depth = 32, .subtract = true, .upper = true},
      Spacing::reversed);
  return cases;
}

[[maybe_unused]] const bool kRegistered =
    register_table<MeasureTrial>("MeasureColumnsCases", measure_columns_cases()) &&
    register_table<ProductTrial>("AddProductsCases", add_products_cases()) &&
    register_table<GatherTrial>("GatherSymmetricCases", gather_symmetric_cases()) &&
    register_table<FactorTrial>("FactorRowsCases", factor_rows_cases());

}  // namespace

const std::vector<PlainCase<MeasureColumns>>& measure_columns_cases() {
  static const auto cases = make_measure_cases();
  return cases;
}

const std::vector<PlainCase<AddProducts>>& add_products_cases() {
  static const auto cases = make_product_cases();
  return cases;
}

const std::vector<PlainCase<GatherSymmetric>>& gather_symmetric_cases() {
  static const std::vector<PlainCase<GatherSymmetric>> cases = {
      {"whole", {.size = 150, .width = 150, .damping = 0.25F}, Spacing::unaligned},
      {"blocks", {.size = 150, .width = 64, .damping = 0.25F}},
      {"within_one_block", {.size = 5, .width = 128}},
  };
  return cases;
}

const std::vector<PlainCase<FactorRows>>& factor_rows_cases() {
  static const std::vector<PlainCase<FactorRows>> cases = {
      {"wide", {.rows = 32, .size = 333}},
      {"short", {.rows = 13, .size = 50}, Spacing::unaligned},
      {"last_block", {.rows = 32, .size = 32}},
      {"one_value", {.rows = 1, .size = 1}},
  };
  return cases;
}

}  // namespace narrowgauge::test
