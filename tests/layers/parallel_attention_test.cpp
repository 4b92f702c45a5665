// Ranks are threads here. tests/python has real processes, and many more kinds of layer.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "layers/context_impl.h"
#include "narrowgauge/attention_layers.h"
#include "narrowgauge/attention_shards.h"
#include "narrowgauge/joint_attention.h"
#include "support/data.h"
#include "support/devices.h"
#include "support/expect.h"
#include "support/thread_ranks.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Group = std::shared_ptr<Collectives>;

constexpr std::int64_t kRanks = 4;
constexpr std::int64_t kHidden = 48;
constexpr std::int64_t kRows = 45;
constexpr Heads kHeads = {.query = 8, .key_value = 2, .size = 16};
constexpr std::int64_t kQueries = kHeads.query * kHeads.size;
constexpr std::int64_t kFused = kQueries + 2 * kHeads.key_value * kHeads.size;

AttentionProjections projections(const Parallel& parallel, Device device) {
  Random random(1);
  const auto weight = [&random](const Shape& shape) {
    return quantize(random.tensor(f32, shape, 0.2F), Scheme::named("w8a16"));
  };
  const AttentionOptions options = {.heads = kHeads, .parallel = parallel};
  const std::vector<WeightAndBias> whole = {
      {weight({kFused, kHidden}), random.tensor(f32, {kFused})}};
  const WeightAndBias input = shard_attention_inputs(options, whole).at(0);
  const QuantizedWeight output = shard_attention_output(options, weight({kHidden, kQueries}));
  return {
      .inputs = {Linear(input.weight, device, {.bias = input.bias})},
      .output = Linear(output, device,
                       {.bias = random.tensor(f32, {kHidden}), .input_ranks = parallel.tensor})};
}

/// With all that takes scratch or kernels of its own when it is split.
SelfAttention self_attention(const Parallel& parallel, MaskExtent extent, Device device) {
  Random random(2);
  AttentionOptions options = {
      .heads = kHeads,
      .norm = QueryKeyNorm{.norm = {.span = HeadNorm::Span::all_heads},
                           .query = {.weight = random.tensor(f32, {kQueries})}},
      .rope = Rope{.width = kHeads.size},
      .score = {.bias = RelativeBias{random.tensor(f32, {16, kHeads.query}),
                                     {.count = 16, .max_distance = 12}},
                .sinks = random.tensor(f32, {kHeads.query})},
      .mask = {.extent = extent},
      .parallel = parallel};
  if (extent == MaskExtent::causal) {
    options.mask.sparsity = {.block_tokens = 16, .local_blocks = 1, .stride = 3, .head_step = 1};
  }
  return {options, {.projections = projections(parallel, device), .inner_norm = InnerNorm{}}};
}

/// Runs a layer on one rank's rows, with a context that counts its allocations.
class Rank {
 public:
  Rank(Parallel parallel, Device device)
      : parallel_(std::move(parallel)),
        context_(device, {.threads = 1, .allocator = [this, device](std::size_t bytes) {
                            ++allocations_;
                            return runtime_of(device).allocate(static_cast<std::int64_t>(bytes));
                          }}) {}

  /// `call` takes the layer, a context, a batch, x and y.
  template <class Layer, class Call>
  void expect_like(const Layer& whole, const Layer& split, const Call& call) {
    split.prepare(context_, {.rows = kRows, .sequences = 3});
    const int prepared = allocations_;
    const Device device = context_.device();
    Context other(device, {.threads = 1});
    for (const AttentionBatch::Sequences& sequences :
         std::vector<AttentionBatch::Sequences>{{{.tokens = kRows}},
                                                {{.tokens = 30}, {.tokens = 0}, {.tokens = 7}},
                                                {{.tokens = 1}}}) {
      const AttentionBatch all = AttentionBatch::uncached(other, sequences);
      const AttentionBatch own =
          AttentionBatch::uncached(other, sequences, {.context_ranks = parallel_.context});
      const auto own_rows = [&own](const Tensor& rows) {
        return rows.slice(0, own.first_row(), own.first_row() + own.rows());
      };
      const Tensor x = upload(Random(3).tensor(f32, {all.rows(), kHidden}), device);
      const Tensor expected = other.allocate(f32, x.shape());
      const Tensor y = other.allocate(f32, {own.rows(), kHidden});
      call(whole, other, all, x, expected);
      other.synchronize();
      call(split, context_, own, own_rows(x), y);
      context_.synchronize();
      // The results are of the order of 10, and ranks add in another order.
      EXPECT_TRUE(all_near(transfer(y, Device::cpu()), own_rows(transfer(expected, Device::cpu())),
                           [](const Element&) { return 1e-4; }));
    }
    EXPECT_EQ(allocations_, prepared);
  }

 private:
  Parallel parallel_;
  int allocations_ = 0;
  Context context_;
};

template <class Work>
void on_each_split(const Work& work) {
  run_on_ranks(kRanks, [&](const Group& group) { work(Parallel{.tensor = group}); });
  run_on_ranks(kRanks, [&](const Group& group) { work(Parallel{.context = group}); });
}

using ParallelAttention = DeviceTest;
NARROWGAUGE_TEST_ON_EVERY_DEVICE(ParallelAttention);

TEST_P(ParallelAttention, SelfAttentionMatchesOneRankAndAllocatesNothingOncePrepared) {
  const Device device = GetParam();
  const auto call = [](const SelfAttention& layer, Context& context, const AttentionBatch& batch,
                       const Tensor& x, const Tensor& y) { layer.forward(context, {batch}, x, y); };
  for (const MaskExtent extent : {MaskExtent::causal, MaskExtent::all}) {
    on_each_split([&](const Parallel& parallel) {
      Rank(parallel, device)
          .expect_like(self_attention({}, extent, device), self_attention(parallel, extent, device),
                       call);
    });
  }
}

TEST_P(ParallelAttention, JointAttentionMatchesOneRankAndAllocatesNothingOncePrepared) {
  const Device device = GetParam();
  const auto joint = [device](const Parallel& parallel, bool causal) {
    const auto [inputs, output] = projections(parallel, device);
    const JointStream stream = {.inputs = inputs, .output = output};
    return JointAttention(
        {.heads = kHeads, .causal = causal, .residual = true, .parallel = parallel}, stream,
        stream);
  };
  // The condition's queries see both streams, and so its result is the one compared.
  const auto call = [device](const JointAttention& layer, Context& context,
                             const AttentionBatch& batch, const Tensor& x, const Tensor& y) {
    const Tensor of_sample = allocate_on(device, f32, y.shape());
    layer.forward(context, {batch, x, of_sample}, JointRows{batch, x, y});
    context.synchronize();
  };
  for (const bool causal : {false, true}) {
    on_each_split([&](const Parallel& parallel) {
      Rank(parallel, device).expect_like(joint({}, causal), joint(parallel, causal), call);
    });
  }
}

TEST(ParallelAttentionRanks, OneThatLeavesFailsTheOthers) {
  const auto work = [](const Group& group) {
    Context context(Device::cpu(), {.threads = 1});
    const SelfAttention layer = self_attention({.tensor = group}, MaskExtent::all, Device::cpu());
    const Tensor x = Random(3).tensor(f32, {2, kHidden});
    if (group->rank() != 1) {
      layer.forward(context, {AttentionBatch::uncached(context, {{.tokens = 2}})}, x, x);
    }
  };
  EXPECT_THROW(run_on_ranks(kRanks, work), DeviceError);
}

}  // namespace
}  // namespace narrowgauge::test
