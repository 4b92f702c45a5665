#include <gmock/gmock.h>

#include "layers/attention_batch_impl.h"
#include "model/tiny_checkpoint.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

using testing::ElementsAre;
using Ints = std::vector<std::int32_t>;
using Flags = std::vector<std::uint8_t>;
using Sequences = AttentionBatch::Sequences;

const CacheLayer kLayer = {.key_value_heads = 2, .key_size = 8};

template <class T>
std::vector<T> first(std::size_t count, const T* table) {
  return {table, table + count};
}

/// On the host, where the tables can be read as they are.
class BatchTest : public testing::Test {
 protected:
  AttentionBatch append(const Sequences& sequences, const AttentionBatchOptions& options = {}) {
    return AttentionBatch::appending(context_, cache_, sequences, options);
  }

  static LayerBatch view(const AttentionBatch& batch, const CacheLayer& needs = kLayer) {
    return batch.impl().view({.operation = "test", .needs = needs});
  }

  Context context_{Device::cpu()};
  KvCache cache_{
      Device::cpu(), DType::f32, {kLayer}, {.tokens = 128, .sequences = 3, .page_tokens = 16}};
};

TEST_F(BatchTest, MixesPromptsChunksAndSingleTokensInAnyOrder) {
  append({{.index = 2, .tokens = 20}, {.index = 1, .tokens = 4}});
  const AttentionBatch batch = append(
      {{.index = 2, .tokens = 1}, {.index = 0}, {.index = 1, .tokens = 3, .planned_length = 50}});
  const LayerBatch layer = view(batch);
  EXPECT_EQ(layer.traits.shape,
            (BatchShape{.sequences = 3, .tokens = 4, .max_new_tokens = 3, .max_keys = 21}));
  EXPECT_THAT(first(4, layer.tables.first_token), ElementsAre(0, 1, 1, 4));
  EXPECT_THAT(first(3, layer.tables.cached), ElementsAre(20, 0, 4));
  EXPECT_THAT(first(3, layer.tables.lengths), ElementsAre(21, 0, 50));
  EXPECT_THAT(first(4, layer.tables.sequence_of), ElementsAre(0, 2, 2, 2));
  EXPECT_THAT(first(4, layer.tables.positions), ElementsAre(20, 4, 5, 6));
  EXPECT_EQ(append({}).rows(), 0);
}

TEST_F(BatchTest, GivesEveryTokenThreePositions) {
  const AttentionBatch batch =
      append({{.index = 0, .tokens = 2, .positions = Ints{7, 8, 1, 2, 3, 4}},
              {.index = 1, .tokens = 1, .positions = Ints{9}},
              {.index = 2, .tokens = 1}});
  const LayerBatch layer = view(batch);
  EXPECT_THAT(first(12, layer.tables.positions), ElementsAre(7, 8, 9, 0, 1, 2, 9, 0, 3, 4, 9, 0));
  EXPECT_EQ(layer.traits.position_axes, 3);
}

TEST_F(BatchTest, PlacesATreesTokensAtTheirDepths) {
  append({{.tokens = 10}});
  const AttentionBatch batch =
      append({{.tokens = 5, .parents = Ints{-1, 0, 0, 2, -1}}, {.index = 1, .tokens = 2}});
  const LayerBatch layer = view(batch);
  EXPECT_EQ(layer.traits.custom, Mask::Custom::tree);
  EXPECT_THAT(first(7, layer.mask.depths), ElementsAre(0, 1, 1, 2, 0, 0, 1));
  EXPECT_THAT(first(7, layer.tables.positions), ElementsAre(10, 11, 11, 12, 10, 0, 1));
  EXPECT_THAT(first(7, layer.mask.custom.data), ElementsAre(1, 3, 5, 13, 16, 1, 3));
  EXPECT_THAT(first(2, layer.tables.lengths), ElementsAre(13, 2));
}

TEST_F(BatchTest, PacksMasksAndLetsAllThroughForASequenceWithout) {
  append({{.tokens = 33}});
  Flags mask(34);
  mask[1] = mask[33] = 2;
  const AttentionBatch batch =
      append({{.tokens = 1, .mask = mask},
              {.index = 1, .tokens = 1, .packed_mask = std::vector<std::uint32_t>{1}},
              {.index = 2, .tokens = 2, .key_mask = Flags{0, 1}}});
  const MaskTables tables = view(batch).mask;
  EXPECT_THAT(first(8, tables.custom.data), ElementsAre(2, 2, 1, 0, ~0U, ~0U, ~0U, ~0U));
  EXPECT_THAT(first(6, tables.padding.data), ElementsAre(~0U, ~0U, ~0U, ~0U, 2, 0));
}

TEST_F(BatchTest, MapsPaddedRowsToPackedOnesAndBack) {
  const auto batch =
      AttentionBatch::uncached(context_, {{.tokens = 2}, {}, {.tokens = 1}}, {.padded_tokens = 2});
  EXPECT_EQ(batch.rows(), 6);
  const PaddedRows padding = batch.impl().extras().padding().value();
  EXPECT_THAT(first(3, padding.padded_rows), ElementsAre(0, 1, 4));
  EXPECT_THAT(first(6, padding.packed_rows), ElementsAre(0, 1, 3, 3, 2, 3));
}

TEST_F(BatchTest, GivesShortUncachedSequencesSmallPages) {
  constexpr std::int64_t kTokenBytes = 128;
  const auto slots_of = [&](const Sequences& sequences) {
    const auto batch = AttentionBatch::uncached(context_, sequences);
    return batch.impl().scratch_bytes({.operation = "test", .needs = kLayer}) / kTokenBytes;
  };
  EXPECT_EQ(slots_of(Sequences(1000, {.tokens = 2})), 1000 * 16);
  EXPECT_EQ(slots_of({{.tokens = 62}, {.tokens = 1}}), 5 * 16);
  EXPECT_EQ(slots_of({{.tokens = 63}, {.tokens = 1}}), 2 * 64);
}

TEST_F(BatchTest, TakesTheCallersPages) {
  const Ints pages = {5, 0, 9, 3};
  const AttentionBatch batch =
      append({{.tokens = 3, .page_list = {{.cached = 30, .pages = pages}}}});
  EXPECT_THAT(first(3, view(batch).tables.page_table), ElementsAre(5, 0, 9));
  EXPECT_EQ(cache_.length(0), 0);

  const auto with = [&](std::int64_t cached, const Ints& list) {
    append({{.tokens = 1, .page_list = {{.cached = cached, .pages = list}}}});
  };
  EXPECT_REFUSED(with(16, {0}), "17 tokens need 2 pages of 16, but the list has 1");
  EXPECT_REFUSED(with(0, {10}), "from 0 to 9, but is 10");
  EXPECT_REFUSED(with(0, {-1}), "from 0 to 9, but is -1");
  EXPECT_REFUSED(with(-1, {0}), "cached tokens must be from 0");
  EXPECT_REFUSED(append({{.page_list = {{.pages = pages}}}, {}}), "all sequences have page lists");
  EXPECT_REFUSED(AttentionBatch::uncached(context_, {{.page_list = {{.pages = pages}}}}),
                 "needs a cache");
  append({{.tokens = 1}});
  EXPECT_REFUSED(with(0, {1}), "holds no sequence of its own");
}

TEST_F(BatchTest, ReadsWithoutChangingTheCache) {
  const AttentionBatch encoded = append({{.index = 1, .tokens = 20}});
  const Sequences beams = {{.index = 1, .tokens = 1}, {.index = 1, .tokens = 2}};
  const AttentionBatch batch = AttentionBatch::reading(context_, cache_, beams);
  EXPECT_THAT(first(2, view(batch).tables.cached), ElementsAre(20, 20));
  EXPECT_EQ(cache_.length(1), 20);
  EXPECT_EQ(view(encoded).traits.shape.tokens, 20);

  EXPECT_REFUSED(AttentionBatch::reading(context_, cache_, {{.tokens = 1}}), "no keys are cached");
  EXPECT_REFUSED(
      AttentionBatch::reading(context_, cache_, {{.index = 1, .tokens = 1, .prefix_length = 1}}),
      "no prefix or parents");
}

TEST_F(BatchTest, ServesOnlyLayersThatSuitAnUnchangedCache) {
  const AttentionBatch batch = append({{.tokens = 2}});
  EXPECT_REFUSED(view(batch, {.key_value_heads = 1, .key_size = 8}), "needs a cache of 1 heads");
  EXPECT_REFUSED(batch.impl().view({.operation = "test", .needs = kLayer, .dtype = DType::f16}),
                 "activations of");
  EXPECT_REFUSED(batch.impl().view({.operation = "test", .needs = kLayer, .layer = 1}),
                 "from 0 to 0, but is 1");
  cache_.truncate(0, 1);
  EXPECT_REFUSED(view(batch), "the cache has changed");

  KvCache windowed(Device::cpu(), DType::f32, {{.window = 9, .sink_tokens = 2}}, {.tokens = 99});
  const auto narrow = AttentionBatch::appending(context_, windowed, {{.tokens = 2}});
  EXPECT_EQ(view(narrow, {.window = 7}).traits.shape.tokens, 2);
  EXPECT_REFUSED(view(narrow, {.window = 8}), "keeps only a window of 9 with 2 sink tokens");
  EXPECT_REFUSED(view(narrow, {}), "sees all keys");
}

TEST_F(BatchTest, RefusesBadSequencesAndLeavesTheCacheAsItWas) {
  const AttentionBatch before = append({{.tokens = 3}});
  const auto with = [&](const AttentionBatch::Sequence& sequence) {
    append({{.index = 1, .tokens = 1}, sequence});
  };
  EXPECT_REFUSED(with({.index = 3}), "from 0 to 2, but is 3");
  EXPECT_REFUSED(with({.index = 1}), "sequence 1 twice");
  EXPECT_REFUSED(with({.tokens = -1}), "entry 1: tokens must be from 0");
  EXPECT_REFUSED(with({.tokens = 1 << 29}), "full");
  EXPECT_REFUSED(with({.tokens = 157}), "full");
  EXPECT_REFUSED(with({.planned_length = -1}), "planned_length must be from 0");
  EXPECT_REFUSED(with({.prefix_length = -1}), "prefix_length must be from 0");
  EXPECT_REFUSED(with({.tokens = 2, .positions = Ints{1, 2, 3}}), "positions must be [axes, 2]");
  EXPECT_REFUSED(with({.positions = Ints{1}}), "positions must be [axes, 0]");
  EXPECT_REFUSED(with({.tokens = 1, .positions = Ints{-1}}), "a position must be from 0");
  EXPECT_REFUSED(with({.tokens = 1, .key_mask = Flags(3)}), "key_mask must have 1 x 4");
  EXPECT_REFUSED(with({.tokens = 2, .mask = Flags(4)}), "mask must have 2 x 5");
  EXPECT_REFUSED(with({.tokens = 2, .parents = Ints{-1}}), "needs a parent");
  EXPECT_REFUSED(with({.tokens = 2, .parents = Ints{-1, 1}}), "an earlier token or -1");
  EXPECT_REFUSED(with({.tokens = 1, .mask = Flags(4), .parents = Ints{-1}}), "draft trees cannot");
  EXPECT_REFUSED(append({{.tokens = 3}}, {.padded_tokens = 2}), "does not fit padded_tokens = 2");

  Context elsewhere(Device::reference());
  EXPECT_REFUSED(AttentionBatch::appending(elsewhere, cache_, {}), "but the context is on");
  EXPECT_EQ(cache_.length(0), 3);
  EXPECT_EQ(cache_.length(1), 0);
  EXPECT_EQ(view(before).traits.shape.tokens, 3);
}

TEST_F(BatchTest, RefusesHugeTablesBeforeMakingThem) {
  EXPECT_REFUSED(AttentionBatch::uncached(context_, {{.tokens = 1 << 30}}), "split it");
  EXPECT_REFUSED(AttentionBatch::uncached(context_, {{}}, {.padded_tokens = 1 << 30}), "split it");
  EXPECT_REFUSED(
      AttentionBatch::uncached(context_, {{.tokens = 1, .parents = Ints{-1}}, {.tokens = 1 << 20}}),
      "split it");
}

TEST_F(BatchTest, ReusesTheMemoryOfBatchesThatAreGone) {
  CountingContext counting(Device::cpu());
  const auto plan = [&](std::int64_t tokens) {
    return AttentionBatch::uncached(counting.context, {{.tokens = tokens}});
  };
  const AttentionBatch kept = plan(7);
  std::ignore = plan(1);
  const int allocations = counting.allocations;
  for (std::int64_t tokens = 1; tokens < 50; ++tokens) {
    EXPECT_EQ(view(plan(tokens)).traits.shape.tokens, tokens);
  }
  EXPECT_EQ(counting.allocations, allocations);
  EXPECT_THAT(first(2, view(kept).tables.first_token), ElementsAre(0, 7));
}

}  // namespace
}  // namespace narrowgauge::test
