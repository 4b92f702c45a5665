#include <gtest/gtest.h>

#include <limits>
#include <utility>
#include <vector>

#include "layers/projection.h"
#include "ops/rig.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"

namespace narrowgauge::cuda {
namespace {

TEST(FewRows, TakesBothProductsOfOneTokensExperts) {
  for (const std::string_view name : Scheme::names()) {
    const Scheme scheme = Scheme::named(name);
    const DType element = scheme.weights ? scheme.weights->element : DType::bf16;
    const auto kernel_for = [&](const Rows& rows, std::int64_t n, std::int64_t k) {
      const WeightSpec weight = {.scheme = scheme, .element = element, .n = n, .k = k};
      const Matmul::Problem problem = {.rows = rows,
                                       .weight = packed_spec(weight, Math::exact),
                                       .input = DType::bf16,
                                       .output = DType::bf16,
                                       .static_scale = name == "w8a8-fp8-tensor"};
      return choose<Matmul>(problem, Hardware::named("h100")).kernel;
    };
    const Rows gathered = {.count = 2, .gathered = true, .experts = 8, .sources = 1};
    EXPECT_EQ(kernel_for(gathered, 28672, 4096), "cuda.few_rows") << name;
    EXPECT_EQ(kernel_for({.count = 2, .experts = 8}, 4096, 14336), "cuda.few_rows") << name;
  }
}

constexpr std::int64_t kExperts = 1024;
constexpr std::int64_t kSlots = 128;
constexpr std::int64_t kChannels = 32;
constexpr std::int64_t kColumns = 64;

/// Routes one token after another, and multiplies its rows without waiting in between. So many
/// slots take long to choose, and each product starts on the ranges that were there before.
std::vector<Tensor> products_right_after_routing(Device device, std::string_view kernel) {
  const Route::Problem route = {
      .tokens = 1, .experts = kExperts, .slots = kSlots, .routing = Routing{.top_k = kSlots}};
  const Matmul::Problem product = {
      .rows = {.count = kSlots, .experts = kExperts},
      .weight = {.scheme = {}, .element = DType::bf16, .n = kChannels, .k = kColumns},
      .input = DType::bf16};

  test::Random random(1);
  test::Rig rig(device);
  std::vector<QuantizedWeight> weights;
  weights.reserve(kExperts);
  for (std::int64_t expert = 0; expert < kExperts; ++expert) {
    weights.push_back(random.weight(product.weight));
  }
  // They start as numbers that are no ranges at all.
  const auto words = [&](std::int64_t count) {
    return rig.input(random.tensor(DType::f32, {1, count}));
  };
  Route::Operands routes = {.ids = words(kSlots).row<std::int32_t>(0),
                            .weights = words(kSlots).row<float>(0),
                            .slot_rows = words(kSlots).row<std::int32_t>(0),
                            .offsets = words(kExperts + 1).row<std::int32_t>(0),
                            .row_tokens = words(kSlots).row<std::int32_t>(0),
                            .row_experts = words(kSlots).row<std::int32_t>(0)};
  Matmul::Operands operands = {.input = {rig.input(random.tensor(DType::bf16, {kSlots, kColumns}))},
                               .weight = rig.input(weights),
                               .output = {},
                               .ranges = routes.ranges(),
                               .expert_bytes = rig.expert_bytes(product.weight)};
  std::vector<std::pair<Matrix, test::Placed>> tokens;
  for (int token = 0; token < 4; ++token) {
    const Matrix logits = rig.input(random.tensor(DType::f32, {1, kExperts}));
    tokens.emplace_back(logits, rig.output(DType::f32, {kSlots, kChannels}));
  }

  Context context(device);
  Preparation preparation(context.impl().hardware());
  preparation.add<Route>(route);
  preparation.add<Matmul>(product, kernel);
  preparation.finish(context);
  for (const auto& [logits, output] : tokens) {
    routes.logits = logits;
    operands.output = output.matrix;
    run<Route>(context, route, routes);
    run<Matmul>(context, product, operands, kernel);
  }
  context.synchronize();

  std::vector<Tensor> results;
  results.reserve(tokens.size());
  for (const auto& [logits, output] : tokens) {
    results.push_back(test::Rig::read(output));
  }
  return results;
}

class FewRowsOnAGpu : public testing::Test {
 protected:
  void SetUp() override { test::require_device(Device::cuda()); }
};

TEST_F(FewRowsOnAGpu, cuda_FollowsRangesThatTheLaunchBeforeItChanges) {
  const std::vector<Tensor> expected = products_right_after_routing(Device::reference(), {});
  const std::vector<Tensor> actual = products_right_after_routing(Device::cuda(), "cuda.few_rows");
  // The results are near 1, and only their fp32 sums are rounded.
  const auto tolerance = [](const test::Element& /*element*/) {
    return 4 * kColumns * std::numeric_limits<float>::epsilon();
  };
  for (std::size_t token = 0; token < expected.size(); ++token) {
    EXPECT_TRUE(test::all_near(actual[token], expected[token], tolerance)) << "token " << token;
  }
}

}  // namespace
}  // namespace narrowgauge::cuda
