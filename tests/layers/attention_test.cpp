#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "device_tensors.h"
#include "layers/attention_impl.h"
#include "layers/attention_limits.h"
#include "narrowgauge/attention_layers.h"
#include "narrowgauge/joint_attention.h"
#include "narrowgauge/latent_attention.h"
#include "support/expect.h"

// What only C++ can reach: memory, strides and overlap. The values are tested from Python.
namespace narrowgauge::test {
namespace {

using enum DType;
using Sequences = AttentionBatch::Sequences;

constexpr Heads kHeads = {.query = 4, .key_value = 2, .size = 16};
constexpr std::int64_t kQueries = 64;
constexpr std::int64_t kKeys = 32;
constexpr std::int64_t kFused = kQueries + 2 * kKeys;
constexpr std::int64_t kHidden = 96;
constexpr std::int64_t kRows = 24;

AttentionOptions streaming() {
  const Window window = {.keys = 10, .sink_tokens = 2, .shifts_positions = true};
  return {.heads = kHeads, .rope = Rope{.width = 16}, .mask = {.window = window}};
}

AttentionInputs split(const Tensor& fused, std::int64_t first = 0) {
  return {.queries = fused.slice(1, first, first + kQueries),
          .keys = fused.slice(1, first + kQueries, first + kQueries + kKeys),
          .values = fused.slice(1, first + kQueries + kKeys, first + kFused)};
}

Linear linear(Device device, const Shape& shape, std::string_view scheme = "none") {
  return {quantize(Random(1).tensor(bf16, shape, 0.2F), Scheme::named(scheme)), device};
}

AttentionProjections projections(Device device, std::string_view scheme = "none") {
  return {.inputs = {linear(device, {kFused, kHidden}, scheme)},
          .output = linear(device, {kHidden, kQueries}, scheme)};
}

class AttentionOnDevice : public ContextTest {
 protected:
  [[nodiscard]] static Tensor random(const Shape& shape) {
    return on_device(Random(2).tensor(bf16, shape));
  }

  [[nodiscard]] static KvCache cache_for(const Attention& layer) {
    return {GetParam(), bf16, {layer.cache_layer()}, {.tokens = 1024, .sequences = 3}};
  }

  /// A context whose allocations are counted. Batches are planned on the other one.
  [[nodiscard]] Context counting_context() {
    const Allocator counting = [this](std::size_t bytes) {
      ++allocations;
      return runtime_of(GetParam()).allocate(static_cast<std::int64_t>(bytes));
    };
    return Context(GetParam(), {.stream = context().impl().stream(), .allocator = counting});
  }

  int allocations = 0;
};

NARROWGAUGE_TEST_ON_EVERY_DEVICE(AttentionOnDevice);

TEST_P(AttentionOnDevice, AllocatesNothingOncePrepared) {
  const Attention layer(streaming(), GetParam());
  KvCache cache = cache_for(layer);
  Context counted = counting_context();
  layer.prepare(counted, {.dtype = bf16,
                          .rows = kRows,
                          .sequences = 3,
                          .keys = 200,
                          .cache = &cache,
                          .padded_rows = true,
                          .trees = true,
                          .log_sums = true});
  const int prepared = allocations;

  const Tensor fused = random({kRows, kFused});
  const Tensor output = context().allocate(bf16, {kRows, kQueries + 8});
  const Tensor sums = context().allocate(f32, {kRows, kHeads.query});
  const auto step = [&](const Sequences& sequences, const AttentionBatchOptions& options = {}) {
    const AttentionBatch batch = AttentionBatch::appending(context(), cache, sequences, options);
    const AttentionInputs inputs = split(fused.slice(0, 0, batch.rows()));
    const Tensor rows = output.slice(0, 0, batch.rows());
    layer.store(counted, {batch}, inputs.keys.value(), inputs.values);
    layer.forward(counted, {batch}, inputs, rows.slice(1, 0, kQueries));
    layer.forward(counted, {batch}, inputs, rows.slice(1, 1, 1 + kQueries),
                  sums.slice(0, 0, batch.rows()));
  };
  constexpr std::array kParents = {-1, 0, 0, 1, -1};
  for (int round = 0; round < 5; ++round) {
    step({{.index = 0, .tokens = 1}, {.index = 1, .tokens = 1}, {.index = 2, .tokens = 1}});
    step({{.index = 1, .tokens = kRows}});
    step({{.index = 0, .tokens = 12}, {.index = 2, .tokens = 12}}, {.padded_tokens = 12});
    step({{.index = 2, .tokens = 5, .parents = kParents}, {.index = 0, .tokens = 0}});
  }
  counted.synchronize();
  EXPECT_GT(prepared, 0);
  EXPECT_EQ(allocations, prepared);
}

TEST_P(AttentionOnDevice, ALayerWithProjectionsAllocatesNothingOncePrepared) {
  const SelfAttention layer({.heads = kHeads}, {.projections = projections(GetParam(), "w8a8-int8"),
                                                .inner_norm = InnerNorm{},
                                                .vision = projections(GetParam())});
  Context counted = counting_context();
  layer.prepare(counted, {.dtype = bf16, .rows = kRows, .sequences = kRows});
  const int prepared = allocations;

  const Tensor x = random({kRows, kHidden});
  const Tensor y = context().allocate(bf16, {kRows, kHidden});
  const std::vector<std::uint8_t> vision = {0, 1, 1, 0};
  for (const Sequences& sequences :
       {Sequences(kRows, {.tokens = 1}), Sequences(kRows / 4, {.tokens = 4, .vision = vision}),
        Sequences(1, {.tokens = kRows})}) {
    const AttentionStep step = {AttentionBatch::uncached(context(), sequences)};
    layer.forward(counted, step, x, y);
    layer.forward(counted, step, x, y, {.skip = true});
  }
  counted.synchronize();
  EXPECT_EQ(allocations, prepared);
}

TEST_P(AttentionOnDevice, LatentAttentionAllocatesNothingOncePrepared) {
  const auto compression = [](std::int64_t features, std::int64_t rank) {
    return Compression{linear(GetParam(), {features, kHidden}), Random(3).tensor(f32, {rank})};
  };
  const LatentWeights weights = {
      .query_compression = compression(24, 24),
      .query = linear(GetParam(), {kQueries, 24}),
      .key_value_compression = compression(40, 32),
      .key_value_up = quantize(Random(4).tensor(bf16, {kQueries, 32}), Scheme::named("w8a16")),
      .output = linear(GetParam(), {kHidden, 32})};
  const LatentAttention layer(weights, {.heads = 4, .rope = Rope{.width = 8}});
  KvCache cache(GetParam(), bf16, {layer.cache_layer()}, {.tokens = 1024, .sequences = 2});
  Context counted = counting_context();
  layer.prepare(counted,
                {.dtype = bf16, .rows = kRows, .sequences = 2, .keys = 100, .cache = &cache});
  const int prepared = allocations;

  const Tensor x = random({kRows, kHidden});
  const Tensor y = context().allocate(bf16, {kRows, kHidden});
  for (const std::int64_t second : {kRows - 1, kRows - 1, std::int64_t{1}}) {
    const Sequences sequences = {{.index = 0, .tokens = 1}, {.index = 1, .tokens = second}};
    const AttentionStep step = {AttentionBatch::appending(context(), cache, sequences)};
    layer.forward(counted, step, x.slice(0, 0, 1 + second), y.slice(0, 0, 1 + second));
  }
  counted.synchronize();
  EXPECT_EQ(allocations, prepared);
}

TEST_P(AttentionOnDevice, JointAttentionAllocatesNothingOncePreparedAndKeepsItsInputs) {
  const auto [inputs, output] = projections(GetParam());
  const JointAttention layer(
      {.heads = kHeads, .residual = true, .divisor = 2},
      {.input_norm = InputNorm{.groups = 4}, .inputs = inputs, .output = output},
      JointStream{.input_norm = InputNorm{}, .inputs = inputs});
  Context counted = counting_context();
  layer.prepare(counted, {.dtype = bf16, .rows = kRows, .sequences = 2});
  const int prepared = allocations;

  const AttentionBatch batch =
      AttentionBatch::uncached(context(), {{.tokens = kRows - 1}, {.tokens = 1}});
  const Tensor x = random({kRows, kHidden});
  const Tensor y = context().allocate(bf16, {kRows, kHidden});
  const JointRows condition = {batch, x, context().allocate(bf16, {kRows, kQueries})};
  layer.forward(counted, {batch, x, y});
  layer.forward(counted, {batch, x, y}, condition);
  counted.synchronize();
  EXPECT_EQ(allocations, prepared);

  EXPECT_REFUSED(layer.forward(counted, {batch, x, x}), "apart from the other tensors");
  EXPECT_REFUSED(
      layer.forward(counted, {batch, x, y}, JointRows{batch, x, y.slice(1, 0, kQueries)}),
      "apart from the other tensors");
  EXPECT_REFUSED(layer.forward(counted, {batch, x}), "has queries, and needs y");
}

TEST_P(AttentionOnDevice, CrossAttentionAllocatesNothingOncePrepared) {
  const CrossAttention layer({.heads = kHeads}, {.projections = projections(GetParam())});
  KvCache cache = cache_for(layer.attention());
  Context counted = counting_context();
  layer.prepare(counted, {.dtype = bf16, .rows = kRows, .keys = kRows, .cache = &cache});
  const int prepared = allocations;

  const Tensor x = random({kRows, kHidden});
  const Sequences sequences = {{.tokens = kRows}};
  layer.store(counted, {AttentionBatch::appending(context(), cache, sequences)}, x);
  layer.forward(counted, {AttentionBatch::reading(context(), cache, sequences)}, x, x);
  counted.synchronize();
  EXPECT_EQ(allocations, prepared);
}

TEST_P(AttentionOnDevice, TakesRowsAtAnyOffsetAndWritesOnlyItsOwn) {
  const Attention layer({.heads = kHeads, .rope = Rope{.width = 16}}, GetParam());
  const AttentionStep step = {AttentionBatch::uncached(context(), {{.tokens = kRows}})};
  const Tensor wide = Random(2).tensor(bf16, {kRows, kFused + 3});
  const Tensor expected = context().allocate(bf16, {kRows, kQueries});
  layer.forward(context(), step, split(on_device(wide.slice(1, 1, 1 + kFused))), expected);

  const Tensor output = on_device(wide);
  layer.forward(context(), step, split(on_device(wide), 1), output.slice(1, 3, 3 + kQueries));
  const Tensor written = on_host(output);
  EXPECT_TRUE(all_equal(written.slice(1, 3, 3 + kQueries), on_host(expected)));
  EXPECT_TRUE(all_equal(written.slice(1, 0, 3), wide.slice(1, 0, 3)));
  EXPECT_TRUE(
      all_equal(written.slice(1, 3 + kQueries, kFused), wide.slice(1, 3 + kQueries, kFused)));
}

TEST_P(AttentionOnDevice, MayWriteOverItsInput) {
  const SelfAttention layer({.heads = kHeads}, {.projections = projections(GetParam())});
  const AttentionStep step = {AttentionBatch::uncached(context(), {{.tokens = kRows}})};
  const Tensor x = random({kRows, kHidden});
  const Tensor y = context().allocate(bf16, {kRows, kHidden});
  layer.forward(context(), step, x, y);
  layer.forward(context(), step, x, x, {.skip = true});
  layer.forward(context(), step, x, x);
  EXPECT_TRUE(all_equal(on_host(x), on_host(y)));
}

TEST(AttentionPreparation, HasTheGpuKernelsOfEveryStepWithinItsLimits) {
  constexpr std::int64_t kSequences = 6;
  constexpr std::int64_t kMostTokens = 40;
  Context context(Device::cpu());
  AttentionOptions options = streaming();
  options.heads.size = 128;
  const Attention layer(options, Device::cpu());
  KvCache cache(Device::cpu(), bf16, {layer.cache_layer()},
                {.tokens = 8192, .sequences = kSequences, .batch_tokens = 256});
  const AttentionLimits limits = {.dtype = bf16,
                                  .rows = kSequences * kMostTokens,
                                  .sequences = kSequences,
                                  .keys = 1000,
                                  .cache = &cache,
                                  .padded_rows = true};
  Preparation all(Hardware::named("h100"));
  layer.impl().prepare(all, context, limits);

  Random random(3);
  for (int round = 0; round < 25; ++round) {
    const std::int64_t most = std::array<std::int64_t, 3>{1, 8, kMostTokens}.at(round % 3);
    Sequences sequences(1 + random.below(kSequences));
    for (std::int64_t index = 0; index < std::ssize(sequences); ++index) {
      sequences[index] = {.index = index, .tokens = random.below(most + 1)};
    }
    const AttentionBatchOptions rows = {round % 2 == 0 ? std::optional(most) : std::nullopt};
    const AttentionStep step = {AttentionBatch::appending(context, cache, sequences, rows)};
    const AttentionCall::Form form =
        layer.impl().check(context, step, bf16, CacheAppend::Parts::all);
    Preparation one(Hardware::named("h100"));
    AttentionCall(layer.impl().core(), form).prepare(one);
    EXPECT_TRUE(std::ranges::includes(all.programs(), one.programs())) << "round " << round;
  }
}

TEST(AttentionPreparation, CoversUncachedPagesOfBothSizes) {
  constexpr std::int64_t kMostRows = 260;
  Context context(Device::cpu());
  const Attention layer({.heads = {.query = 8, .key_value = 2, .size = 128}}, Device::cpu());
  for (const std::int64_t count : {1, 8, 9, 200}) {
    const AttentionLimits limits = {.dtype = bf16, .rows = kMostRows, .sequences = count};
    Preparation all(Hardware::named("h100"));
    layer.impl().prepare(all, context, limits);

    Sequences sequences(count, {.tokens = 1});
    sequences.front().tokens += kMostRows - count;
    const AttentionStep step = {AttentionBatch::uncached(context, sequences)};
    const AttentionCall::Form form =
        layer.impl().check(context, step, bf16, CacheAppend::Parts::all);
    Preparation one(Hardware::named("h100"));
    AttentionCall(layer.impl().core(), form).prepare(one);
    EXPECT_EQ(form.batch.format.page_tokens, count <= 8 ? 64 : 16);
    EXPECT_LE(form.page_bytes, most_uncached_bytes(layer.cache_layer(), limits));
    EXPECT_TRUE(std::ranges::includes(all.programs(), one.programs())) << count << " sequences";
  }
}

TEST(AttentionArguments, AreChecked) {
  const Device device = Device::reference();
  Context context(device);
  const SelfAttention layer({.heads = kHeads}, {.projections = projections(device)});
  const Attention& attention = layer.attention();
  const AttentionStep step = {AttentionBatch::uncached(context, {{.tokens = kRows}})};
  const AttentionInputs inputs = split(Random(2).tensor(f32, {kRows, kFused}));
  const Tensor output = Tensor::allocate(f32, {kRows, kQueries});
  const auto with_sums = [&](const Tensor& sums) {
    attention.forward(context, step, inputs, output, sums);
  };

  EXPECT_REFUSED(attention.forward(context, step, inputs, output.slice(0, 1, kRows)),
                 "the output must be [..., 64] or [..., 4, 16] with the batch's 24 rows");
  EXPECT_REFUSED(attention.forward(context, step, inputs, Tensor::allocate(f16, {kRows, kQueries})),
                 "the output must be float32");
  EXPECT_REFUSED(with_sums(Tensor::allocate(f32, {kRows, 2})), "log-sums must be [..., 4]");
  EXPECT_REFUSED(with_sums(Tensor::allocate(f16, {kRows, 4})), "log-sums must be float32");
  EXPECT_REFUSED(with_sums(Tensor::allocate(f32, {kRows, 5}).slice(1, 0, 4)), "must be dense");
  EXPECT_REFUSED(with_sums(Tensor::view(output.data(), f32, {kRows, 4})), "must not overlap");

  const Tensor x = Random(2).tensor(f32, {kRows + 1, kHidden});
  EXPECT_REFUSED(layer.forward(context, step, x.slice(0, 0, kRows), output),
                 "y must have the shape [24, 96]");
  EXPECT_REFUSED(
      layer.forward(context, step, x.slice(0, 0, kRows), x.slice(0, 1, kRows + 1), {.skip = true}),
      "y must be x or apart from it");

  Context other(Device::cpu());
  EXPECT_REFUSED(attention.forward(other, step, inputs, output),
                 "built for reference, but the context is on cpu");
  EXPECT_REFUSED(layer.prepare(other, {}), "built for reference, but the context is on cpu");
}

}  // namespace
}  // namespace narrowgauge::test
