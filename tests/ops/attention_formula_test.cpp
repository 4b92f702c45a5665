#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <string>

#include "ops/attention_tables.h"
#include "ops/paged_batch.h"
#include "support/data.h"

// The reference's attention against masks that are drawn out, and against the formula in fp64.
namespace narrowgauge::test {
namespace {

using Extent = Mask::Extent;
using Picture = std::vector<std::string>;

constexpr std::int64_t kSize = 64;
constexpr Heads kHeads = {.query = 2, .key_value = 1, .size = kSize};

/// One sequence in one page. Value j is unit vector j, so the output is the softmax's weights.
struct Probe {
  Probe(const Sequence& sequence, const Score& score, const Mask& mask)
      : entry{.name = {},
              .problem = {.batch = shape_of({sequence}),
                          .heads = kHeads,
                          .cache = {.page_tokens = kSize},
                          .score = score,
                          .mask = mask},
              .sequences = {sequence}},
        tables(entry),
        queries(Random(1).bells(sequence.added * kHeads.query * kSize)) {}

  /// `[new tokens, heads, keys]`.
  [[nodiscard]] std::vector<float> weights() const {
    const PagedBatch batch(entry.sequences, kHeads, kSize);
    std::vector<float> key_pool(batch.pool_shape()[0] * kSize);
    std::vector<float> value_pool = key_pool;
    for (std::int64_t key = 0; key < kSize; ++key) {
      std::copy_n(&keys[key * kSize], kSize, &key_pool[batch.slot(0, 0, key) * kSize]);
      value_pool[batch.slot(0, 0, key) * kSize + key] = 1;
    }
    Rig rig(Device::reference());
    const auto place = [&](const std::vector<float>& pool) {
      return rig.input(tensor_of(DType::f32, batch.pool_shape(), pool)).data;
    };
    const Shape shape = {entry.problem.batch.tokens, kHeads.query * kSize};
    const Placed output = rig.output(DType::f32, shape);
    rig.run<Attend>(entry.problem, {.queries = rig.input(tensor_of(DType::f32, shape, queries)),
                                    .batch = batch.place(rig),
                                    .cache = {place(key_pool), place(value_pool)},
                                    .output = output.matrix,
                                    .score = tables.place_score(rig),
                                    .mask = tables.place_mask(rig)});
    return values_of(Rig::read(output));
  }

  /// A line for each new token, with an x for every `step`th key if it has weight.
  [[nodiscard]] Picture picture(std::int64_t head = 0, std::int64_t step = 1) const {
    const std::vector<float> all = weights();
    Picture lines(entry.problem.batch.tokens);
    for (std::int64_t token = 0; token < std::ssize(lines); ++token) {
      for (std::int64_t key = 0; key < entry.problem.batch.max_keys; key += step) {
        lines[token] += all[(token * kHeads.query + head) * kSize + key] == 0 ? '.' : 'x';
      }
    }
    return lines;
  }

  AttentionCase entry;
  AttentionTables tables;
  std::vector<float> queries;
  std::vector<float> keys = Random(2).bells(kSize * kSize);
};

Probe masked(const Sequence& sequence, const Mask& mask) {
  return {sequence, {.scale = 0.125F}, mask};
}

AttentionTables::Flags flags_of(const Picture& picture) {
  AttentionTables::Flags flags;
  for (const std::string& line : picture) {
    std::vector<bool>& row = flags.emplace_back();
    for (const char mark : line) {
      row.push_back(mark == 'x');
    }
  }
  return flags;
}

TEST(ReferenceMask, EndsWithItsExtent) {
  EXPECT_EQ(masked({2, 3}, {}).picture(), (Picture{"xxx..", "xxxx.", "xxxxx"}));
  EXPECT_EQ(masked({2, 2}, {.extent = Extent::all}).picture(), (Picture{"xxxx", "xxxx"}));
  EXPECT_EQ(masked({2, 2}, {.extent = Extent::cross}).picture(), (Picture{"xx..", "xx.."}));
  EXPECT_EQ(masked({0, 2}, {.extent = Extent::cross}).picture(), (Picture{"..", ".."}));

  Probe prefix = masked({0, 4}, {.extent = Extent::prefix});
  prefix.tables.prefix_lengths = {3};
  EXPECT_EQ(prefix.picture(), (Picture{"xxx.", "xxx.", "xxx.", "xxxx"}));
}

TEST(ReferenceMask, CountsSinkTokensInTheWindow) {
  EXPECT_EQ(masked({3, 4}, {.window = 4, .sink_tokens = 1}).picture(),
            (Picture{"xxxx...", "x.xxx..", "x..xxx.", "x...xxx"}));
}

TEST(ReferenceMask, ShiftsSparseBlocksWithTheHead) {
  const Probe probe =
      masked({63, 1},
             {.sparsity = {{.block_tokens = 16, .local_blocks = 1, .stride = 3, .head_step = 1}}});
  EXPECT_EQ(probe.picture(0, 8), Picture{"....xxxx"});
  EXPECT_EQ(probe.picture(1, 8), Picture{"..xx..xx"});
}

TEST(ReferenceMask, GivesZerosToATokenThatSeesNothing) {
  Probe probe = masked({0, 4}, {.padded = true});
  probe.tables.padding = flags_of({".x.x"});
  EXPECT_EQ(probe.picture(), (Picture{"....", ".x..", ".x..", ".x.x"}));
}

TEST(ReferenceMask, FollowsCustomBits) {
  Probe any = masked({1, 2}, {.extent = Extent::all, .custom = Mask::Custom::all_keys});
  any.tables.custom = flags_of({"..x", "xx."});
  EXPECT_EQ(any.picture(), (Picture{"..x", "xx."}));

  Probe tree = masked({2, 4}, {.custom = Mask::Custom::tree});
  tree.tables.custom = flags_of({"x...", "xx..", "x.x.", "xx.x"});
  tree.tables.depths = {0, 1, 1, 2};
  EXPECT_EQ(tree.picture(), (Picture{"xxx...", "xxxx..", "xxx.x.", "xxxx.x"}));
}

TEST(ReferenceMask, PlacesATreesWindowByDepth) {
  Probe probe = masked({2, 5}, {.window = 3, .sink_tokens = 1, .custom = Mask::Custom::tree});
  probe.tables.custom = flags_of({"x....", "xx...", "xxx..", "x..x.", "x..xx"});
  probe.tables.depths = {0, 1, 2, 1, 2};
  EXPECT_EQ(probe.picture(), (Picture{"xxx....", "x.xx...", "x..xx..", "x.x..x.", "x....xx"}));
}

TEST(ReferenceScore, GivesAPathOfATreeTheWeightsOfAPlainText) {
  constexpr std::int32_t kCached = 30;
  constexpr std::array kPath = {0, 3, 4};
  const Score score = {.scale = 0.125F, .logn_length = 4, .bias = Score::Bias::alibi};
  Mask mask = {.window = 20, .sparsity = {{.block_tokens = 16, .local_blocks = 1, .stride = 7}}};
  Probe text({kCached, 3}, score, mask);
  mask.custom = Mask::Custom::tree;
  Probe tree({kCached, 5}, score, mask);
  tree.tables.custom = flags_of({"x....", "xx...", "xxx..", "x..x.", "x..xx"});
  tree.tables.depths = {0, 1, 2, 1, 2};
  tree.tables.bias = text.tables.bias;
  constexpr std::int64_t kRow = kHeads.query * kSize;
  for (int depth = 0; depth < 3; ++depth) {
    std::copy_n(&tree.queries[kPath[depth] * kRow], kRow, &text.queries[depth * kRow]);
    std::copy_n(&tree.keys[(kCached + kPath[depth]) * kSize], kSize,
                &text.keys[(kCached + depth) * kSize]);
  }

  const std::vector<float> in_text = text.weights();
  const std::vector<float> in_tree = tree.weights();
  for (int depth = 0; depth < 3; ++depth) {
    for (int key = 0; key <= kCached + depth; ++key) {
      const int tree_key = key < kCached ? key : kCached + kPath[key - kCached];
      EXPECT_EQ(in_tree[kPath[depth] * kRow + tree_key], in_text[depth * kRow + key])
          << depth << ", " << key;
    }
  }
}

TEST(ReferenceScore, FollowsTheFormula) {
  constexpr int kLength = 60;
  using Bias = Score::Bias;
  for (const Bias kind : {Bias::alibi, Bias::by_distance, Bias::by_pair}) {
    const Probe probe(
        {5, kLength - 5},
        {.scale = 0.25F, .logn_length = 10, .softcap = 3, .bias = kind, .learned_sinks = true},
        {.extent = Extent::all});
    const std::vector<float>& table = probe.tables.bias;
    const std::vector<float> weights = probe.weights();

    for (std::int64_t row = 0; row < std::ssize(weights) / kSize; ++row) {
      const int head = static_cast<int>(row % 2);
      const int i = static_cast<int>(5 + row / 2);
      std::vector<double> powers;
      double total = std::exp(double{probe.tables.sinks[head]});
      for (int j = 0; j < kLength; ++j) {
        double product = 0;
        for (int channel = 0; channel < kSize; ++channel) {
          product += double{probe.queries[row * kSize + channel]} * probe.keys[j * kSize + channel];
        }
        double score = 3 * std::tanh(0.25 * std::max(1.0, std::log10(i + 1)) * product / 3);
        if (kind == Bias::alibi) {
          score += double{table[head]} * (j - i);
        } else if (kind == Bias::by_distance) {
          score += table[head * 81 + std::clamp(j - i + 40, 0, 80)];
        } else {
          score += table[head * kLength * kLength + i * kLength + j];
        }
        total += powers.emplace_back(std::exp(score));
      }
      for (int j = 0; j < kLength; ++j) {
        ASSERT_NEAR(weights[row * kSize + j] * total / powers[j], 1, 0x1p-23) << row << ", " << j;
      }
    }
  }
}

}  // namespace
}  // namespace narrowgauge::test
