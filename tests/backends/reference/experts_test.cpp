// The reference's routing and products over experts, held to values worked out apart from it.

#include <cmath>
#include <limits>

#include "ops/route_data.h"
#include "support/data.h"
#include "support/expect.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using enum RouteData::Result;
using Ids = std::vector<std::int32_t>;
using Values = std::vector<float>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

testing::AssertionResult is_about(const Tensor& actual, const Values& expected) {
  return all_near(actual, tensor_of(f32, actual.shape(), expected),
                  [](const Element& element) { return 1e-6 * std::abs(element.value); });
}

/// The logits whose softmax is in proportion to `odds`, and whose sigmoid is odds / (1 + odds).
Values logs_of(Values odds) {
  for (float& value : odds) {
    value = std::log(value);
  }
  return odds;
}

Outputs route(const Routing& routing, const Values& logits, const Values& bias = {}) {
  const Route::Problem problem = {
      .tokens = 1, .experts = std::ssize(logits), .slots = routing.top_k, .routing = routing};
  return RouteData{.problem = problem, .logits = logits, .selection_bias = bias}.expected();
}

void expect_choice(const Outputs& routes, const Ids& ids, const Values& weights) {
  EXPECT_EQ(integers_of(routes[kIds]), ids);
  EXPECT_TRUE(is_about(routes[kWeights], weights));
}

TEST(ReferenceRouting, WeighsByTheSoftmax) {
  const Values logits = logs_of({1, 3, 1, 5});
  expect_choice(route({.top_k = 3}, logits), {3, 1, 0}, {0.5F, 0.3F, 0.1F});
  expect_choice(route({.top_k = 2, .renormalize = true, .factor = 8}, logits), {3, 1}, {5, 3});
  expect_choice(route({.top_k = 3}, {-900, -300, 0}), {2, 1, 0}, {1, 0, 0});
}

TEST(ReferenceRouting, ChoosesWithinTheBestGroups) {
  const Values logits = logs_of({5, 4, 1, 6, 3, 1});
  expect_choice(route({.top_k = 2, .groups = 3, .factor = 20}, logits), {3, 2}, {6, 1});
  expect_choice(route({.top_k = 2, .groups = 3, .group_rank = GroupRank::best_two}, logits), {0, 1},
                {0.25F, 0.2F});
}

TEST(ReferenceRouting, RanksWithTheBiasAndWeighsWithout) {
  // The scores are 0.5, 0.75, 0.8 and 0.2, and the keys -1.1, -1.25, -1.05 and -1.8.
  const Routing routing = {.top_k = 2,
                           .score = RouterScore::sigmoid,
                           .groups = 2,
                           .group_rank = GroupRank::best_two,
                           .renormalize = true,
                           .factor = 2.5F};
  expect_choice(route(routing, logs_of({1, 3, 4, 0.25F}), {-1.6F, -2, -1.85F, -2}), {0, 1},
                {1, 1.5F});
}

TEST(ReferenceRouting, MixesOnlyTheLogitsNearEachPick) {
  // Within 2% of 100 is 99, and within 2% of that are 97.5 and itself.
  expect_choice(route({.top_k = 2, .score = RouterScore::sparse_mixer}, {97.5F, 100, 90, 99}),
                {1, 3}, {1 / (1 + std::exp(-1.0F)), 1 / (1 + std::exp(-1.5F))});
  expect_choice(route({.top_k = 2, .score = RouterScore::sparse_mixer}, {0, 0, -1}), {0, 1},
                {0.5F, 1});
}

TEST(ReferenceRouting, RanksNanLowestAndDroppedGroupsBelowThat) {
  expect_choice(route({.top_k = 3}, {kNan, -kInfinity, 1}), {2, 0, 1}, {kNan, kNan, kNan});
  expect_choice(
      route({.top_k = 2, .score = RouterScore::sigmoid, .groups = 2}, {0, 0, kNan, kInfinity}),
      {3, 2}, {1, kNan});
}

TEST(ReferenceRouting, SortsSlotsByExpertAndThenByToken) {
  const Outputs routes = RouteData{
      .problem = {.tokens = 4, .experts = 3, .slots = 2},
      .ids = {2, 0, -1, 2, 2, 2, 3,
              0}}.expected();
  EXPECT_EQ(integers_of(routes[kSlotRows]), (Ids{2, 0, -1, 3, 4, 5, -1, 1}));
  EXPECT_EQ(integers_of(routes[kOffsets]), (Ids{0, 2, 2, 6}));
  EXPECT_EQ(integers_of(routes[kRowTokens]), (Ids{0, 3, 0, 1, 2, 2, 0, 0}));
  EXPECT_EQ(integers_of(routes[kRowExperts]), (Ids{0, 0, 2, 2, 2, 2, 0, 0}));
}

class ReferenceExperts : public testing::Test {
 protected:
  Matrix matrix(const Shape& shape, const Values& values) {
    return rig.input(tensor_of(f32, shape, values));
  }

  Rig rig{Device::reference()};
};

TEST_F(ReferenceExperts, NarrowsRangesToARunOfTokens) {
  const Placed ranges = rig.output(i32, {2, 3});
  rig.run<NarrowRoutes>({.experts = 3}, {.offsets = rig.input(Ids{0, 2, 2, 6}),
                                         .row_tokens = rig.input(Ids{0, 3, 0, 1, 2, 2, 0, 0}),
                                         .first_token = 1,
                                         .end_token = 3,
                                         .starts = ranges.matrix.row<std::int32_t>(0),
                                         .ends = ranges.matrix.row<std::int32_t>(1)});
  EXPECT_EQ(integers_of(Rig::read(ranges)), (Ids{1, 2, 3, 1, 2, 6}));
}

TEST_F(ReferenceExperts, CombinesSlotsTheSharedRowAndTheResidual) {
  const Placed output = rig.output(f32, {2, 1});
  rig.run<Combine>({.tokens = 2, .slots = 2, .columns = 1},
                   {.rows = matrix({4, 1}, {1, 2, 4, kNan}),
                    .slot_rows = rig.input(Ids{2, 0, -1, 1}),
                    .weights = rig.input(Values{0.5F, 3, kNan, -1}),
                    .shared = matrix({2, 1}, {20, 40}),
                    .shared_logits = matrix({2, 1}, logs_of({1, 3})),
                    .residual = matrix({2, 1}, {100, 200}),
                    .output = output.matrix});
  EXPECT_TRUE(is_about(Rig::read(output), {2 + 3 + 10 + 100, -2 + 30 + 200}));
}

TEST_F(ReferenceExperts, MultipliesEachRangeByItsOwnWeight) {
  const auto weight = [](const Values& codes, float scale) {
    return QuantizedWeight(Scheme::named("w8a8-int8"), {.codes = tensor_of(i8, {1, 2}, codes),
                                                        .scales = tensor_of(f32, {1, 1}, {scale})});
  };
  const std::vector weights = {weight({1, 0}, 1), weight({9, 9}, 9), weight({1, -1}, 0.5F)};
  const WeightSpec spec = spec_of(weights.front());
  const Placed output = rig.output(tensor_of(f32, {4, 1}, {7, 7, 7, 7}));
  rig.run<Matmul>(
      {.rows = {.count = 4, .gathered = true, .experts = 3, .sources = 2}, .weight = spec},
      {.input = {.values = matrix({2, 2}, {127, 27, 254, 54}),
                 .gather = rig.input(Ids{1, 0, 0, 1})},
       .weight = rig.input(weights),
       .bias = rig.input(Values{1000, 2000, 3000}),
       .output = output.matrix,
       .ranges = {.starts = rig.input(Ids{0, 1, 2}), .ends = rig.input(Ids{1, 1, 4})},
       .expert_bytes = rig.expert_bytes(spec)});
  EXPECT_TRUE(is_about(Rig::read(output), {1254, 7, 3050, 3100}));
}

TEST_F(ReferenceExperts, GivesEachExpertItsOwnColumnsAndScale) {
  const Placed codes = rig.output(i8, {2, 2});
  const Placed scales = rig.output(f32, {2, 1});
  rig.run<Prologue>({.rows = {.count = 2, .gathered = true, .experts = 2, .sources = 1},
                     .columns = 2,
                     .quantization = kInt8Tensor,
                     .column_map = {.reordered_from = 2, .multiplied = true},
                     .scaling = Scaling::divisor},
                    {.input = {.values = matrix({1, 2}, {8, 20}),
                               .gather = rig.input(Ids{0, 0}),
                               .order = rig.input(Ids{0, 1, -1, -1, 1, 0}),
                               .multipliers = rig.input(Values{1, 2, 0, 0, 3, 4}),
                               .given = {.pointer = rig.input(Values{2, 4})},
                               .row_experts = rig.input(Ids{0, 1})},
                     .output = codes.matrix,
                     .scales = scales.matrix.row<float>(0)});
  EXPECT_TRUE(is_about(Rig::read(codes), {4, 20, 15, 8}));
  EXPECT_TRUE(is_about(Rig::read(scales), {2, 4}));
}

TEST_F(ReferenceExperts, ClampsTheGateFromAboveAndTheLinearHalfFromBothSides) {
  // With this alpha, the sigmoid of g is 3^g / (1 + 3^g).
  const ClampedGate clamped = {.limit = 2, .alpha = std::log(3.0F)};
  const Values expected = {1.5F * 0.75F, 3 * 2 * 0.9F, -1 * -3 / 28.0F, kNan};

  const Placed gated = rig.output(f32, {1, 4});
  rig.run<Prologue>(
      {.rows = {.count = 1}, .columns = 4, .gate = Activation::silu, .clamped_gate = clamped},
      {.input = {.values = matrix({1, 8}, {1, 5, -3, kNan, 0.5F, 9, -9, 0})},
       .output = gated.matrix});
  EXPECT_TRUE(is_about(Rig::read(gated), expected));

  const QuantizedWeight weight({},
                               {.codes = tensor_of(f32, {8, 1}, {1, 0.5F, 5, 9, -3, -9, 0, kNan})});
  const Placed product = rig.output(f32, {1, 4});
  rig.run<Matmul>(
      {.rows = {.count = 1},
       .weight = spec_of(weight),
       .epilogue = {.activation = Activation::silu, .gated = true, .clamped_gate = clamped}},
      {.input = {.values = matrix({1, 1}, {1})},
       .weight = rig.input(weight),
       .output = product.matrix});
  EXPECT_TRUE(is_about(Rig::read(product), expected));
}

}  // namespace
}  // namespace narrowgauge::test
