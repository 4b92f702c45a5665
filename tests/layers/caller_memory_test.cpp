#include <algorithm>
#include <memory>
#include <vector>

#include "device_tensors.h"
#include "formats/samples.h"
#include "layers/expert_unpacker.h"
#include "layers/moe_impl.h"
#include "support/expect.h"

// What a framework needs: to own the layers' memory, and to get their weights back.
namespace narrowgauge::test {
namespace {

using enum DType;
using Product = ExpertUnpacker::Product;

constexpr std::int64_t kExperts = 3;
constexpr std::int64_t kHidden = 128;
constexpr std::int64_t kInner = 64;
constexpr std::int64_t kTokens = 40;

class CallerMemory : public ContextTest {
 protected:
  [[nodiscard]] Allocator allocator() {
    return [this](std::size_t size) {
      const auto bytes = static_cast<std::int64_t>(size);
      std::shared_ptr<void> memory = runtime_of(GetParam()).allocate(bytes);
      blocks_.push_back({.memory = memory, .bytes = bytes});
      return memory;
    };
  }

  [[nodiscard]] std::int64_t allocations() const { return std::ssize(blocks_); }

  [[nodiscard]] std::int64_t live_bytes() const {
    std::int64_t total = 0;
    for (const Allocation& block : blocks_) {
      total += block.memory.expired() ? 0 : block.bytes;
    }
    return total;
  }

  template <class Layer>
  [[nodiscard]] Tensor result_of(const Layer& layer, Context& context) {
    const Tensor x = on_device(Random(1).tensor(bf16, {kTokens, kHidden}));
    const Tensor y = allocate_on(GetParam(), bf16, {kTokens, kHidden});
    layer.forward(context, x, y);
    context.synchronize();
    return on_host(y);
  }

 private:
  struct Allocation {
    std::weak_ptr<void> memory;
    std::int64_t bytes = 0;
  };

  std::vector<Allocation> blocks_;
};

QuantizedWeight square_weight(std::string_view scheme) {
  return quantize(Random(2).tensor(bf16, {kHidden, kHidden}), Scheme::named(scheme));
}

MoeExperts experts_in(const Scheme& scheme, std::int64_t count) {
  Random random(count);
  const auto weights = [&](std::int64_t n, std::int64_t k) {
    return quantize_experts(random.tensor(bf16, {count, n, k}, 0.1F), scheme);
  };
  return {.gate = weights(kInner, kHidden),
          .up = weights(kInner, kHidden),
          .down = weights(kHidden, kInner)};
}

void expect_unpacks(const MoeExperts& experts, Device device) {
  const Moe layer(experts, device);
  const ExpertUnpacker unpacker(experts);
  const auto expect_product = [&](Product product, const std::vector<QuantizedWeight>& given) {
    for (std::int64_t expert = 0; expert < std::ssize(given); ++expert) {
      expect_same_weight(unpacker.unpack(layer.impl().mlp.experts(), product, expert),
                         given[expert]);
    }
  };
  expect_product(Product::gate, experts.gate);
  expect_product(Product::up, experts.up);
  expect_product(Product::down, experts.down);
}

TEST_P(CallerMemory, HoldsALinearsWeightForAsLongAsTheLayerLives) {
  const QuantizedWeight weight = square_weight("w8a16");
  {
    const Linear layer(weight, GetParam(), {.allocator = allocator()});
    EXPECT_GE(live_bytes(), kHidden * kHidden);
    EXPECT_TRUE(
        all_equal(result_of(layer, context()), result_of(Linear(weight, GetParam()), context())));
  }
  EXPECT_EQ(live_bytes(), 0);
}

TEST_P(CallerMemory, HoldsRoutedAndSharedExperts) {
  const Scheme scheme = Scheme::named("w8a16");
  const QuantizedWeight router = quantize(Random(3).tensor(bf16, {kExperts, kHidden}), Scheme{});
  MoeOptions options = {.router = MoeRouter{.weight = router, .routing = {.top_k = 2}},
                        .shared = experts_in(scheme, 1)};
  const Moe plain(experts_in(scheme, kExperts), GetParam(), options);
  options.allocator = allocator();
  {
    const Moe layer(experts_in(scheme, kExperts), GetParam(), options);
    EXPECT_GE(live_bytes(), (kExperts + 1) * 3 * kInner * kHidden);
    EXPECT_TRUE(all_equal(result_of(layer, context()), result_of(plain, context())));
  }
  EXPECT_EQ(live_bytes(), 0);
}

TEST_P(CallerMemory, MustBeAligned) {
  const Allocator misaligned = [aligned = allocator()](std::size_t bytes) {
    const std::shared_ptr<void> memory = aligned(bytes + 1);
    return std::shared_ptr<void>(memory, static_cast<std::byte*>(memory.get()) + 1);
  };
  EXPECT_REFUSED(Linear(square_weight("w8a16"), GetParam(), {.allocator = misaligned}),
                 "aligned to 256 bytes");
  EXPECT_EQ(live_bytes(), 0);
}

TEST_P(CallerMemory, GetsScratchBackWhenAContextReleasesIt) {
  const Linear layer(square_weight("w8a8-int8"), GetParam());
  const Tensor expected = result_of(layer, context());
  Context borrowing(GetParam());
  borrowing.synchronize();
  borrowing.impl().rebind(context().impl().stream(), allocator());
  EXPECT_EQ(allocations(), 0);
  for (int call = 0; call < 2; ++call) {
    EXPECT_TRUE(all_equal(result_of(layer, borrowing), expected));
    EXPECT_GT(live_bytes(), 0);
    borrowing.impl().release_scratch();
    EXPECT_EQ(live_bytes(), 0);
  }
}

TEST_P(CallerMemory, ExpertsUnpackExactlyInEveryScheme) {
  for (const Scheme& scheme : quantized_schemes()) {
    SCOPED_TRACE(scheme.name());
    MoeExperts experts = experts_in(scheme, kExperts);
    expect_unpacks(experts, GetParam());
    experts.gate.clear();
    expect_unpacks(experts, GetParam());
  }
}

TEST_P(CallerMemory, ExpertsThatAreKeptApartUnpackExactly) {
  const Scheme scheme = Scheme::named("w4a16").with_group_size(32);
  MoeExperts experts = experts_in(scheme, kExperts);
  Random random(4);
  for (QuantizedWeight& weight : experts.gate) {
    weight = with_act_order(random, weight, /*even=*/true).value();
  }
  experts.up[1] = with_act_order(random, experts.up[1], /*even=*/false).value();
  experts.down[2] = experts_in(Scheme::named("nvfp4"), 1).down.front();
  expect_unpacks(experts, GetParam());
}

NARROWGAUGE_TEST_ON_EVERY_DEVICE(CallerMemory);

}  // namespace
}  // namespace narrowgauge::test
