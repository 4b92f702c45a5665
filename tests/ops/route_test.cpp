#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <set>

#include "ops/route_data.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using enum RouteData::Result;
using Values = RouteCase::Values;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::array kNonFinite = {std::numeric_limits<float>::quiet_NaN(), -kInfinity, kInfinity};

float draw_logit(const RouteCase& entry, std::int64_t token, std::int64_t expert, Random& random) {
  const float logit = 1.25F * random.bell();
  switch (entry.values) {
    case Values::one_expert:
      return expert == entry.problem.experts - 1 ? 6 : logit;
    case Values::ties:
      return std::round(logit);
    case Values::close:
      return (token % 2 == 0 ? 4.0F : -4.0F) + logit / 16;
    case Values::far_apart:
      return 100 * logit;
    case Values::non_finite: {
      const bool special = token % 2 == 0 && (token < 6 || random.below(3) == 0);
      return special ? kNonFinite.at(token / 2 % 3) : logit;
    }
    default:
      return logit;
  }
}

std::int32_t draw_id(const RouteCase& entry, Random& random) {
  using Limits = std::numeric_limits<std::int32_t>;
  const auto experts = static_cast<std::int32_t>(entry.problem.experts);
  if (entry.values == Values::all_unused ||
      (entry.values == Values::unused && random.below(3) == 0)) {
    const std::array outside = {-1, -1, -2, experts, 1 << 16, Limits::min(), Limits::max()};
    return outside.at(random.below(std::ssize(outside)));
  }
  return entry.values == Values::one_expert ? experts - 1 : random.below(experts);
}

RouteData draw_data(const RouteCase& entry) {
  const Route::Problem& problem = entry.problem;
  Random random(1);
  RouteData data = {.problem = problem};
  if (!problem.routing) {
    data.ids.resize(problem.rows());
    std::ranges::generate(data.ids, [&] { return draw_id(entry, random); });
    return data;
  }
  for (std::int64_t token = 0; token < problem.tokens; ++token) {
    for (std::int64_t expert = 0; expert < problem.experts; ++expert) {
      data.logits.push_back(draw_logit(entry, token, expert, random));
    }
  }
  if (entry.selection_bias) {
    // About the size of the scores, and all below them, so that a dropped group must not count as
    // 0.
    const bool is_softmax = problem.routing->score == RouterScore::softmax;
    const float size = is_softmax ? 4 / static_cast<float>(problem.experts) : 0.25F;
    data.selection_bias.resize(problem.experts);
    std::ranges::generate(data.selection_bias,
                          [&] { return random.uniform(-5 * size, -4 * size); });
  }
  return data;
}

/// Moves the logits by far more than any rounding does, and equal ones alike. The opposite
/// `pattern` moves them the other way.
RouteData shaken(RouteData data, std::int32_t pattern) {
  for (float& logit : data.logits) {
    // Adding 0 makes both zeros alike.
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(logit + 0.0F) + 1;
    const std::uint32_t hash = (bits ^ bits >> 15) * static_cast<std::uint32_t>(pattern);
    logit += static_cast<float>(static_cast<std::int32_t>(hash)) * 0x1p-44F;
  }
  return data;
}

class RouteTrial : public Trial {
 public:
  explicit RouteTrial(const RouteCase& entry)
      : case_(entry),
        data_(draw_data(entry)),
        expected_(data_.expected()),
        is_clear_(entry.problem.tokens, true) {
    if (entry.problem.routing && !has_exact_margins()) {
      for (const std::int32_t pattern : {0x61C88647, -0x61C88647, 0x7A143595, -0x7A143595}) {
        doubt_what_changes(shaken(data_, pattern).expected());
      }
      EXPECT_GE(2 * std::ranges::count(is_clear_, true), entry.problem.tokens)
          << "the case leaves too little to compare";
    }
  }

  [[nodiscard]] Outputs run(Rig& rig) const override { return data_.run(rig, case_.spacing); }

  void check(const Outputs& outputs, Device /*device*/) const override {
    if (case_.problem.routing) {
      check_choice(outputs);
    } else {
      EXPECT_EQ(integers_of(outputs[kIds]), data_.ids) << "given ids were written";
      EXPECT_TRUE(all_equal(outputs[kWeights], expected_[kWeights]))
          << "given weights were written";
    }

    RouteData given = {.problem = case_.problem, .ids = integers_of(outputs[kIds])};
    given.problem.routing.reset();
    const Outputs sorted = given.expected();
    for (const auto result : {kSlotRows, kOffsets, kRowTokens, kRowExperts}) {
      EXPECT_TRUE(all_equal(outputs[result], sorted[result])) << "result " << int{result};
    }
  }

 private:
  /// Logits that are ranked as they are leave nothing to rounding.
  [[nodiscard]] bool has_exact_margins() const {
    const Routing& routing = case_.problem.routing.value();
    return routing.score == RouterScore::softmax && routing.groups == 1 && !case_.selection_bias;
  }

  /// A weight jumps if a logit crosses the sparse mixer's threshold.
  void doubt_what_changes(const Outputs& other) {
    const std::array ids = {integers_of(expected_[kIds]), integers_of(other[kIds])};
    const std::array weights = {values_of(expected_[kWeights]), values_of(other[kWeights])};
    for (std::int64_t slot = 0; slot < case_.problem.rows(); ++slot) {
      if (ids[0][slot] != ids[1][slot] ||
          std::abs(weights[0][slot] - weights[1][slot]) > weights[0][slot] / 1024) {
        is_clear_[slot / case_.problem.slots] = false;
      }
    }
  }

  void check_choice(const Outputs& outputs) const {
    const Route::Problem& problem = case_.problem;
    const std::vector<std::int32_t> ids = integers_of(outputs[kIds]);
    for (auto first = ids.begin(); first != ids.end(); first += problem.slots) {
      const std::set<std::int32_t> distinct(first, first + problem.slots);
      ASSERT_EQ(std::ssize(distinct), problem.slots);
      ASSERT_GE(*distinct.begin(), 0);
      ASSERT_LT(*distinct.rbegin(), problem.experts);
    }

    EXPECT_TRUE(all_near(outputs[kIds], expected_[kIds], [&](const Element& id) {
      return is_clear_[id.row] ? 0 : kInfinity;
    })) << "ids";
    // An exponential magnifies the rounding of its argument, which is up to 87.
    EXPECT_TRUE(all_near(outputs[kWeights], expected_[kWeights], [&](const Element& weight) {
      return is_clear_[weight.row] ? 0x1p-16 * weight.value + 0x1p-124 : kInfinity;
    })) << "weights";
  }

  const RouteCase& case_;
  RouteData data_;
  Outputs expected_;
  /// For each token, whether its choice is safe from rounding.
  std::vector<bool> is_clear_;
};

[[maybe_unused]] const bool kRegistered = register_table<RouteTrial>("RouteCases", route_cases());

}  // namespace
}  // namespace narrowgauge::test
