#include <cmath>
#include <limits>

#include "core/check.h"
#include "formats/block_scales.h"
#include "ops/plain_trial.h"
#include "support/data.h"
#include "support/expect.h"

// Every number here has few bits, so that no step before a rounding is inexact. All back ends must
// then agree on every code, at the many ties too.
namespace narrowgauge::test {
namespace {

using enum DType;

/// A multiple of `unit`, up to `limit` of them from zero.
float few_bits(Random& random, std::int64_t limit, float unit) {
  return static_cast<float>(random.below(2 * limit + 1) - limit) * unit;
}

template <class Draw>
Tensor drawn(const Shape& shape, const Draw& draw) {
  std::vector<float> values(shape[0] * shape[1]);
  std::ranges::generate(values, draw);
  return tensor_of(f32, shape, values);
}

/// Of all magnitudes, some of which saturate.
Tensor make_weights(Random& random, const Shape& shape, DType element) {
  const float unit = std::exp2(std::ceil(std::log2(largest_code(element)))) / 32;
  return drawn(shape, [&] { return few_bits(random, 48, std::ldexp(unit, -random.below(6))); });
}

WeightGrid make_grid(Random& random, Rig& rig, const Shape& shape, Spacing spacing) {
  const auto step = [&] {
    return std::ldexp(random.below(2) == 0 ? 1.0F : -1.0F, -random.below(2));
  };
  const auto offset = [&] { return few_bits(random, 2, 0.25F); };
  return {.steps = rig.input(drawn(shape, step), spacing),
          .offsets = rig.input(drawn(shape, offset), spacing)};
}

class ScoreTrial final : public PlainTrial<ScoreRounding> {
 public:
  using PlainTrial::PlainTrial;

  [[nodiscard]] Outputs run(Rig& rig) const override {
    Random random(1);
    const Shape groups = {ceil_div(problem_.inputs, problem_.group_size), problem_.channels};
    const Tensor weights =
        make_weights(random, {problem_.inputs, problem_.channels}, problem_.element);
    const Placed scores = rig.output(f32, {problem_.runs(), problem_.channels}, spacing_);
    rig.run<ScoreRounding>(problem_, {.weights = rig.input(weights, spacing_),
                                      .grid = make_grid(random, rig, groups, spacing_),
                                      .metric = rig.input(make_metric(random)),
                                      .scores = scores.matrix});
    return {Rig::read(scores)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_near(outputs[0], expected()[0], [](const Element& element) {
      return 64 * unit_roundoff(f32) * element.value;
    }));
  }

 private:
  /// Its diagonal dominates, so little cancels in a score.
  [[nodiscard]] std::vector<float> make_metric(Random& random) const {
    const std::int64_t width = problem_.metric_width();
    std::vector<float> metric(problem_.inputs * width, std::numeric_limits<float>::quiet_NaN());
    for (std::int64_t i = 0; i < problem_.inputs; ++i) {
      metric[i * width + i % width] = random.uniform(40, 80);
      for (std::int64_t j = i - i % width; j < i; ++j) {
        metric[i * width + j % width] = metric[j * width + i % width] = random.bell();
      }
    }
    return metric;
  }
};

class RoundTrial final : public PlainTrial<RoundInputs> {
 public:
  using PlainTrial::PlainTrial;

  [[nodiscard]] Outputs run(Rig& rig) const override {
    constexpr std::int64_t kInputs = 70;
    const std::int64_t channels = problem_.channels;
    Random random(2);
    const Shape groups = {ceil_div(kInputs, problem_.group_size), channels};
    const Placed weights =
        rig.output(make_weights(random, {kInputs, channels}, problem_.element), spacing_);
    const auto carried = [&] { return few_bits(random, 8, 0.125F); };
    const Placed errors = rig.output(drawn({problem_.count, channels}, carried), spacing_);
    rig.run<RoundInputs>(problem_, {.inputs = rig.input(random.permutation(kInputs)),
                                    .weights = weights.matrix,
                                    .grid = make_grid(random, rig, groups, spacing_),
                                    .feedback = rig.input(make_feedback(random), spacing_),
                                    .errors = errors.matrix});
    return {Rig::read(weights), Rig::read(errors)};
  }

  void check(const Outputs& outputs, Device /*device*/) const override {
    EXPECT_TRUE(all_equal(outputs[0], expected()[0]));
    EXPECT_TRUE(all_equal(outputs[1], expected()[1]));
  }

 private:
  [[nodiscard]] Tensor make_feedback(Random& random) const {
    const std::int64_t count = problem_.count;
    std::vector<float> values(count * count, std::numeric_limits<float>::quiet_NaN());
    for (std::int64_t i = 0; i < count; ++i) {
      std::generate_n(&values[i * count], i, [&] { return few_bits(random, 2, 0.125F); });
    }
    return tensor_of(f32, {count, count}, values);
  }
};

std::vector<PlainCase<ScoreRounding>> make_score_cases() {
  std::vector<PlainCase<ScoreRounding>> cases;
  for (const bool correlated : {false, true}) {
    const auto add = [&](std::int64_t group_size, DType element, Spacing spacing) {
      const std::string metric = correlated ? "correlated" : "diagonal";
      cases.push_back({case_name({metric, concat("group ", group_size, " ", element)}),
                       {.inputs = 301,
                        .channels = 75,
                        .group_size = group_size,
                        .element = element,
                        .correlated = correlated},
                       spacing});
    };
    add(128, i4, Spacing::padded);
    add(96, i8, Spacing::unaligned);
    add(16, e2m1, Spacing::dense);
    add(301, e4m3, Spacing::reversed);
  }
  return cases;
}

std::vector<PlainCase<RoundInputs>> make_round_cases() {
  std::vector<PlainCase<RoundInputs>> cases;
  for (const DType element : {i4, i8, e2m1, e4m3}) {
    cases.push_back({case_name({"full", concat(element)}),
                     {.count = 32, .channels = 150, .group_size = 16, .element = element}});
  }
  cases.push_back({"short", {.count = 11, .channels = 37, .group_size = 70}, Spacing::unaligned});
  cases.push_back({"one_value", {.count = 1, .channels = 1, .group_size = 32}});
  return cases;
}

[[maybe_unused]] const bool kRegistered =
    register_table<ScoreTrial>("ScoreRoundingCases", score_rounding_cases()) &&
    register_table<RoundTrial>("RoundInputsCases", round_inputs_cases());

}  // namespace

const std::vector<PlainCase<ScoreRounding>>& score_rounding_cases() {
  static const auto cases = make_score_cases();
  return cases;
}

const std::vector<PlainCase<RoundInputs>>& round_inputs_cases() {
  static const auto cases = make_round_cases();
  return cases;
}

}  // namespace narrowgauge::test
