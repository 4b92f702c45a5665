#include "narrowgauge/moe.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "backends/cuda/gpu.h"
#include "backends/cuda/graph.h"
#include "device_tensors.h"
#include "layers/moe_impl.h"
#include "model/tiny_checkpoint.h"
#include "support/expect.h"

// The values are compared with transformers and NumPy in tests/python/test_moe*.py.
namespace narrowgauge::test {
namespace {

using enum DType;

constexpr std::int64_t kExperts = 5;
constexpr std::int64_t kTopK = 2;
constexpr std::int64_t kHidden = 96;
constexpr std::int64_t kInner = 72;
constexpr std::int64_t kTokens = 21;
constexpr float kDeviation = 0.1F;

MoeExperts experts_in(std::string_view scheme, std::int64_t count) {
  Random random(count);
  const auto weights = [&](std::int64_t n, std::int64_t k) {
    return quantize_experts(random.tensor(bf16, {count, n, k}, kDeviation), Scheme::named(scheme));
  };
  return {.gate = weights(kInner, kHidden),
          .up = weights(kInner, kHidden),
          .down = weights(kHidden, kInner),
          .down_bias = random.tensor(f32, {count, kHidden})};
}

QuantizedWeight router_weight(std::int64_t rows = kExperts) {
  return quantize(Random(rows).tensor(bf16, {rows, kHidden}, kDeviation), Scheme{});
}

Moe layer_in(std::string_view scheme, Device device) {
  return {experts_in(scheme, kExperts),
          device,
          {.router = MoeRouter{.weight = router_weight(), .routing = {.top_k = kTopK}},
           .shared = experts_in(scheme, 1),
           .shared_gate = Random(3).tensor(bf16, {kHidden}, kDeviation)}};
}

MoeAdapterParts lora_parts() {
  Random random(4);
  const auto part = [&](const Shape& a, const Shape& b) {
    return MoeAdapterPart{.a = random.tensor(bf16, a, kDeviation), .b = random.tensor(bf16, b)};
  };
  return {.up = part({kExperts, 3, kHidden}, {kExperts, kInner, 3}),
          .down = part({kExperts, 5, kInner}, {kExperts, kHidden, 5}),
          .router = part({2, kHidden}, {kExperts, 2})};
}

using MoeOnDevice = ContextTest;

TEST_P(MoeOnDevice, AllocatesNothingOncePrepared) {
  constexpr std::int64_t kSlots = 3;
  const Tensor x = on_device(Random(5).tensor(bf16, {kTokens, kHidden + 8}));
  const Tensor y = context().allocate(bf16, {kTokens, kHidden});
  const std::vector<std::int32_t> ids = Random(6).indices(kTokens * kSlots, kExperts);
  const MoeRoutes routes = {.ids = on_device(Tensor::view(ids.data(), i32, {kTokens, kSlots})),
                            .weights = on_device(Random(7).tensor(f32, {kTokens, kSlots}))};
  const Moe layer = layer_in("w8a8-int8", GetParam());
  const MoeAdapter adapter(layer, lora_parts());

  CountingContext counting(GetParam());
  Context& counted = counting.context;
  const auto expect_none_from = [&](const auto& call) {
    const int prepared = counting.allocations;
    for (std::int64_t tokens = 0; tokens <= kTokens; ++tokens) {
      for (const std::int64_t first : {0, 1}) {
        const Tensor input = x.slice(0, 0, tokens).slice(1, first, first + kHidden);
        layer.forward(counted, input, y.slice(0, 0, tokens), call(tokens));
      }
    }
    counted.synchronize();
    EXPECT_EQ(counting.allocations, prepared);
  };

  layer.prepare(counted, kTokens, bf16);
  expect_none_from([](std::int64_t) { return MoeCall{}; });

  layer.prepare(counted, kTokens, bf16, kSlots);
  expect_none_from([&](std::int64_t tokens) {
    return MoeCall{.given_routes = MoeRoutes{.ids = routes.ids.slice(0, 0, tokens),
                                             .weights = routes.weights.slice(0, 0, tokens)}};
  });

  adapter.prepare(counted, kTokens, bf16);
  std::vector<MoeAdapterRun> runs;
  expect_none_from([&](std::int64_t tokens) {
    runs = {{.rows = tokens / 3}, {tokens - tokens / 3, adapter}};
    return MoeCall{.adapters = runs};
  });
}

TEST_P(MoeOnDevice, TakesUnalignedViewsAndLeavesTheOutputsNeighboursAlone) {
  const Moe layer = layer_in("w4a16", GetParam());
  const Tensor x = Random(5).tensor(bf16, {kTokens, kHidden + 1});
  const Tensor expected = context().allocate(bf16, {kTokens, kHidden});
  layer.forward(context(), on_device(x.slice(1, 1, kHidden + 1)), expected);

  const Tensor before = Random(6).tensor(bf16, {kTokens, kHidden + 2});
  const Tensor wide = on_device(before);
  const Tensor input = on_device(x);
  layer.forward(context(), input.slice(1, 1, kHidden + 1), wide.slice(1, 1, kHidden + 1));
  const Tensor after = on_host(wide);
  EXPECT_TRUE(all_equal(after.slice(1, 1, kHidden + 1), on_host(expected)));
  for (const std::int64_t edge : {std::int64_t{0}, kHidden + 1}) {
    EXPECT_TRUE(all_equal(after.slice(1, edge, edge + 1), before.slice(1, edge, edge + 1)));
  }
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(MoeOnDevice);

/// The internal layer, in fp32, against the public one with the other steps apart.
class RoutedMlpOnDevice : public ContextTest {
 protected:
  [[nodiscard]] static ExpertSources sources_of(const MoeExperts& experts) {
    const auto reader = [](const std::vector<QuantizedWeight>& weights,
                           const std::optional<Tensor>& bias = {}) {
      return [weights, bias](std::int64_t expert) {
        return ExpertWeight{weights[expert],
                            bias ? std::optional(expert_of(*bias, expert)) : std::nullopt};
      };
    };
    return {.count = std::ssize(experts.up),
            .gate = reader(experts.gate),
            .up = reader(experts.up),
            .down = reader(experts.down, experts.down_bias),
            .activation = {.activation = Activation::silu, .gated = true}};
  }

  /// Of `layer_in("w8a16")`.
  [[nodiscard]] static RoutedMlpDescription description() {
    return {.router = RouterWeights{.weight = router_weight(), .routing = {.top_k = kTopK}},
            .experts = sources_of(experts_in("w8a16", kExperts)),
            .shared = sources_of(experts_in("w8a16", 1)),
            .shared_gate = quantize(Random(3).tensor(bf16, {1, kHidden}, kDeviation), Scheme{})};
  }

  [[nodiscard]] Tensor normalized(const Tensor& x, const NormWeights& weights) {
    Tensor y = context().allocate(f32, x.shape());
    const Tensor weight = on_device(weights.weight);
    norm(context(), x, y, {.weight = weight});
    context().synchronize();
    return y;
  }

  [[nodiscard]] Tensor mixed(const Tensor& x, const MoeCall& call = {}) {
    Tensor y = context().allocate(f32, x.shape());
    layer_.value().forward(context(), x, y, call);
    context().synchronize();
    return y;
  }

  void expect_near(const Tensor& actual, const Tensor& expected) {
    EXPECT_TRUE(all_near(on_host(actual), expected, [](const Element&) { return 1e-4; }));
  }

  void SetUp() override {
    ContextTest::SetUp();
    if (!IsSkipped() && !HasFatalFailure()) {
      layer_.emplace(layer_in("w8a16", GetParam()));
    }
  }

  std::optional<Moe> layer_;
};

TEST_P(RoutedMlpOnDevice, AddsItsResultBetweenNorms) {
  const NormWeights before = {.norm = {}, .weight = Random(8).tensor(f32, {kHidden})};
  const NormWeights after = {.norm = {}, .weight = Random(9).tensor(f32, {kHidden})};
  for (const bool has_norm_after : {false, true}) {
    RoutedMlpDescription described = description();
    described.norm = before;
    described.norm_after = has_norm_after ? std::optional(after) : std::nullopt;
    const RoutedMlp mlp = RoutedMlp(described, GetParam()).clone();
    for (const std::int64_t tokens : {std::int64_t{1}, kTokens}) {
      const Tensor x = Random(5).tensor(f32, {tokens, kHidden}, 3);
      const Tensor hidden = on_device(x);
      const Tensor mixture = mixed(normalized(hidden, before));
      std::vector<float> sum = read(has_norm_after ? normalized(mixture, after) : mixture);
      std::ranges::transform(sum, values_of(x), sum.begin(), std::plus());

      mlp.forward(context(), {.values = as_matrix(hidden, "hidden"), .rows = tokens, .dtype = f32});
      expect_near(hidden, tensor_of(f32, x.shape(), sum));
    }
  }
}

TEST_P(RoutedMlpOnDevice, TakesAFewTokensAtATimeIfScratchIsShort) {
  const MoeAdapter adapter(layer_.value(), lora_parts());
  const auto routes = [this] {
    return MoeRoutes{.ids = context().allocate(i32, {kTokens, kTopK}),
                     .weights = context().allocate(f32, {kTokens, kTopK})};
  };
  const Tensor x = on_device(Random(5).tensor(f32, {kTokens, kHidden}));
  const std::vector<MoeAdapterRun> runs = {{.rows = 5}, {10, adapter}, {.rows = kTokens - 15}};
  const MoeRoutes expected_routes = routes();
  const Tensor expected = mixed(x, {.chosen_routes = expected_routes, .adapters = runs});

  RoutedMlpDescription described = description();
  described.scratch_bytes = 9000;
  const RoutedMlp mlp(described, GetParam());
  const RoutedMlp::Call call = {.tokens = kTokens, .dtype = f32};
  ASSERT_EQ(mlp.tokens_at_a_time(call), 4);
  const Tensor y = context().allocate(f32, x.shape());
  const MoeRoutes chosen = routes();
  const UpdatedTokens updated = {.first = 5, .end = 15, .updates = &adapter.impl().updates};
  mlp.forward(context(), call,
              {.input = as_matrix(x, "x"),
               .output = as_matrix(y, "y"),
               .ids = static_cast<std::int32_t*>(chosen.ids.data()),
               .weights = static_cast<float*>(chosen.weights.data()),
               .updated = {&updated, 1}});
  expect_near(y, on_host(expected));
  expect_near(chosen.weights, on_host(expected_routes.weights));
  EXPECT_EQ(read(chosen.ids), read(expected_routes.ids));
}

TEST_P(RoutedMlpOnDevice, CopiesOfOneExpertAreThatExpert) {
  const MoeExperts one = experts_in("w8a16", 1);
  const Tensor x = on_device(Random(5).tensor(f32, {kTokens, kHidden}));
  const Tensor expected = context().allocate(f32, x.shape());
  const Moe single(one, GetParam(), {.router = MoeRouter{router_weight(1), {}}});
  single.forward(context(), x, expected);

  ExpertSources copies = sources_of(one);
  copies.count = kExperts;
  copies.repeats_first = true;
  const RouterWeights router = {router_weight(), {.top_k = kTopK, .renormalize = true}};
  const RoutedMlp mlp({.router = router, .experts = copies}, GetParam());
  const Tensor y = context().allocate(f32, x.shape());
  mlp.forward(context(), {.tokens = kTokens, .dtype = f32},
              {.input = as_matrix(x, "x"), .output = as_matrix(y, "y")});
  expect_near(y, on_host(expected));
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(RoutedMlpOnDevice);

TEST(Moe, FindsKernelsForEverySchemeOnEveryCard) {
  for (const std::string_view scheme : Scheme::names()) {
    const Moe layer = layer_in(scheme, Device::reference());
    const MoeAdapter adapter(layer, lora_parts());
    for (const std::string_view card : {"h100", "a100"}) {
      Preparation preparation(Hardware::named(card));
      for (const std::int64_t tokens : {1, 300}) {
        EXPECT_NO_THROW(layer.impl().mlp.prepare(preparation, {.tokens = tokens, .dtype = bf16},
                                                 &adapter.impl().updates))
            << scheme << " on " << card;
      }
    }
  }
}

TEST(Moe, RefusesOperandsThatDisagreeOrOverlap) {
  Context context(Device::reference());
  const Moe layer = layer_in("none", Device::reference());
  const Tensor x = Random(5).tensor(f32, {kTokens, kHidden});
  const Tensor y = Tensor::allocate(f32, x.shape());
  EXPECT_REFUSED(layer.forward(context, x, x), "x and y must not overlap");
  EXPECT_REFUSED(layer.forward(context, x, Tensor::allocate(bf16, x.shape())), "y must be like x");

  const MoeRoutes routes = {.ids = Tensor::allocate(i32, {kTokens, kTopK}),
                            .weights = Tensor::view(y.data(), f32, {kTokens, kTopK})};
  EXPECT_REFUSED(layer.forward(context, x, y, {.chosen_routes = routes}),
                 "weights and y must not overlap");
  EXPECT_REFUSED(layer.forward(context, x, y, {.given_routes = routes, .chosen_routes = routes}),
                 "given its routes chooses none");

  Context other(Device::cpu());
  EXPECT_REFUSED(layer.forward(other, x, y), "built for reference, but the context is on cpu");
  EXPECT_REFUSED(quantize_experts(x, Scheme{}), "must be [E, N, K]");
}

class MoeOnGpu : public testing::Test {
 protected:
  void SetUp() override { require_device(Device::cuda()); }
};

TEST_F(MoeOnGpu, cuda_ReplaysAGraphWithOtherRoutes) {
  const cuda::ContextScope scope(cuda::Gpu::at(0).context());
  const Moe layer = layer_in("w8a8-fp8", Device::cuda());
  for (const std::int64_t tokens : {std::int64_t{1}, kTokens}) {
    Context context(layer.device());
    const Tensor x = context.allocate(bf16, {tokens, kHidden});
    const Tensor replayed = context.allocate(bf16, x.shape());
    const Tensor called = context.allocate(bf16, x.shape());
    layer.prepare(context, tokens, bf16);
    // Capturing fails if the call allocates or synchronizes.
    const Stream stream = context.impl().stream();
    const cuda::Graph graph([&] { layer.forward(context, x, replayed); }, stream);
    for (const std::uint64_t seed : {1, 2, 3}) {
      context.copy(Random(seed).tensor(bf16, x.shape()), x);
      graph.replay(stream);
      layer.forward(context, x, called);
      context.synchronize();
      EXPECT_TRUE(all_equal(transfer(replayed, Device::cpu()), transfer(called, Device::cpu())))
          << tokens << " tokens";
    }
  }
}

}  // namespace
}  // namespace narrowgauge::test
