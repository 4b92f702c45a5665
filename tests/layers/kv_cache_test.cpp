#include <cmath>
#include <set>

#include "layers/kv_cache_impl.h"
#include "narrowgauge/attention_batch.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

const CacheLayer kPlain = {.key_value_heads = 1, .key_size = 5};
const CacheLayer kWindowed = {.key_value_heads = 1, .key_size = 5, .window = 100};

KvCache make_cache(const CacheOptions& options, const std::vector<CacheLayer>& layers = {kPlain}) {
  return {Device::reference(), DType::bf16, layers, options};
}

/// So many more tokens for each of the first sequences.
void append(KvCache& cache, const std::vector<std::int64_t>& counts) {
  AttentionBatch::Sequences sequences;
  for (const std::int64_t count : counts) {
    sequences.push_back({.index = std::ssize(sequences), .tokens = count});
  }
  Context context(cache.device());
  std::ignore = AttentionBatch::appending(context, cache, sequences);
}

const PagePool& first_pool(const KvCache& cache) {
  return cache.impl().ledger().pools().front();
}

std::int64_t used_pages(const KvCache& cache) {
  return cache.pages() - first_pool(cache).free_pages();
}

TEST(KvCache, HoldsItsTokensHoweverTheyAreSpread) {
  using Lengths = std::vector<std::int64_t>;
  for (const Lengths& lengths : {Lengths{192, 0, 0}, {1, 1, 190}, {65, 65, 62}}) {
    KvCache cache = make_cache({.tokens = 192, .sequences = 3});
    append(cache, lengths);
    std::set<std::int32_t> pages;
    for (int sequence = 0; sequence < 3; ++sequence) {
      EXPECT_EQ(cache.length(sequence), lengths[sequence]);
      for (std::int64_t token = 0; token < lengths[sequence]; token += 64) {
        EXPECT_TRUE(pages.insert(first_pool(cache).slot_of(sequence, token).page).second);
      }
    }
    EXPECT_LT(*pages.rbegin(), cache.pages());
  }
}

TEST(KvCache, ReusesPagesThatAreGivenBack) {
  KvCache cache = make_cache({.tokens = 128, .sequences = 2});
  append(cache, {192});
  EXPECT_REFUSED(append(cache, {0, 1}), "full: the new tokens need 1 more pages of 64");

  cache.truncate(0, 65);
  append(cache, {0, 64});
  EXPECT_REFUSED(append(cache, {1, 1}), "full");
  EXPECT_EQ(cache.length(0), 65);

  cache.release(0);
  append(cache, {0, 128});
  EXPECT_EQ(cache.length(0), 0);
  EXPECT_EQ(cache.length(1), 192);
}

TEST(KvCache, SharesPagesUntilOneIsWritten) {
  KvCache cache = make_cache({.tokens = 192, .sequences = 3});
  append(cache, {130, 10});
  cache.fork(0, 1);
  cache.fork(0, 2);
  cache.fork(2, 2);
  EXPECT_EQ(cache.length(1), 130);
  EXPECT_EQ(used_pages(cache), 3);

  EXPECT_REFUSED(append(cache, {1, 1, 64}), "full");
  EXPECT_EQ(used_pages(cache), 3);

  // The last to hold the shared page keeps it.
  append(cache, {1, 1, 1});
  EXPECT_EQ(used_pages(cache), 5);
  cache.release(0);
  cache.release(1);
  EXPECT_EQ(used_pages(cache), 3);
  cache.release(2);
  EXPECT_EQ(used_pages(cache), 0);
}

TEST(KvCache, GivesEachContiguousSequenceOnePage) {
  KvCache cache = make_cache({.tokens = 300, .sequences = 3, .contiguous = true}, {kWindowed});
  EXPECT_EQ(cache.pages(), 3);
  EXPECT_EQ(cache.impl().format(0).page_tokens, 512);
  append(cache, {300, 300, 300});
  EXPECT_REFUSED(append(cache, {0, 1}), "sequence 1 would reach 301 tokens");
  cache.truncate(0, 1);
  EXPECT_EQ(cache.length(0), 1);
}

TEST(KvCache, TakesLittleMoreThanItsTokensNeed) {
  const CacheLayer layer = {.key_value_heads = 2, .key_size = 32};
  const auto bytes_a_token = [](const CacheLayer& layer, std::int64_t tokens) {
    return static_cast<double>(make_cache({.tokens = tokens}, {layer}).bytes()) /
           static_cast<double>(tokens);
  };
  for (const std::int64_t tokens : {8'000, 80'000}) {
    EXPECT_NEAR(bytes_a_token(layer, tokens), 2 * 2 * 32 * 2, 1);
    CacheLayer codes = layer;
    codes.codes = DType::i8;
    EXPECT_NEAR(bytes_a_token(codes, tokens), 2 * 2 * (32 + 4), 1);
    codes.key_scales = codes.value_scales = {1};
    EXPECT_NEAR(bytes_a_token(codes, tokens), 2 * 2 * 32, 1);
    EXPECT_NEAR(bytes_a_token({.key_size = 48, .value_size = 32, .latent = true}, tokens), 96, 1);
  }
}

TEST(KvCache, StreamsThroughAWindowInAFixedNumberOfPages) {
  CacheLayer layer = kWindowed;
  layer.sink_tokens = 4;
  const auto cache_for = [&](std::int64_t tokens) {
    return make_cache({.tokens = tokens, .sequences = 2, .batch_tokens = 500}, {layer});
  };
  KvCache cache = cache_for(160'000);
  EXPECT_EQ(cache.bytes(), cache_for(8'000).bytes());
  EXPECT_EQ(cache.bytes(), cache_for(CacheLedger::kMaxTokens).bytes());
  EXPECT_LT(cache.pages(), 20);
  for (std::int64_t round = 0; cache.length(0) < 80'000; ++round) {
    append(cache, {500 - round % 251, round % 251});
  }
  EXPECT_REFUSED(append(cache, {1000}), "window of 100, which have room for a batch of");
}

TEST(KvCache, CutsBackOnlyAsFarAsItsWindowsReach) {
  KvCache cache =
      make_cache({.tokens = 5000, .batch_tokens = 1000, .rewind_tokens = 30}, {kPlain, kWindowed});
  append(cache, {1000});
  // Not even a refused batch frees the pages of the one before.
  EXPECT_REFUSED(append(cache, {2000}), "full");
  cache.truncate(0, 500);

  append(cache, {1});
  EXPECT_REFUSED(cache.truncate(0, 300), "raise rewind_tokens from 30");
  EXPECT_EQ(cache.length(0), 501);
  cache.truncate(0, 470);
  cache.release(0);
  append(cache, {1000});
  EXPECT_EQ(cache.length(0), 1000);
}

TEST(KvCache, AlignsEveryPlane) {
  const CacheLayer codes = {.key_value_heads = 3, .key_size = 7, .codes = DType::e4m3};
  const KvCache cache = make_cache({.tokens = 1, .page_tokens = 16}, {kPlain, codes, kPlain});
  for (int layer = 0; layer < 3; ++layer) {
    const CachePages pages = cache.impl().pages(layer);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pages.keys) % 256, 0U);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pages.values) % 256, 0U);
  }
}

TEST(KvCache, RefusesBadOptions) {
  EXPECT_REFUSED(make_cache({.tokens = 0}), "tokens must be from 1");
  EXPECT_REFUSED(make_cache({.tokens = std::int64_t{1} << 62}), "tokens must be from 1");
  EXPECT_REFUSED(make_cache({.tokens = 1, .sequences = 0}), "sequences must be from 1");
  EXPECT_REFUSED(make_cache({.tokens = 1, .page_tokens = 8}), "page_tokens must be from 16");
  EXPECT_REFUSED(make_cache({.tokens = 1, .page_tokens = 48}), "a power of two, but is 48");
  EXPECT_REFUSED(make_cache({.tokens = 1, .batch_tokens = 0}), "batch_tokens must be from 1");
  EXPECT_REFUSED(make_cache({.tokens = 1, .rewind_tokens = -1}), "rewind_tokens must be from 0");
  EXPECT_REFUSED(make_cache({.tokens = 1 << 30, .sequences = 8, .contiguous = true}), "in all");
  EXPECT_REFUSED(make_cache({.tokens = 1 << 30}, {{.key_value_heads = 4096, .key_size = 256}}),
                 "more than");
  EXPECT_REFUSED(make_cache({.tokens = 1}, {}), "at least one layer");
  EXPECT_REFUSED(KvCache(Device::cpu(), DType::i8, {kPlain}, {.tokens = 1}), "dtype must be");
}

TEST(KvCache, RefusesBadLayers) {
  const auto with = [](const CacheLayer& layer) { make_cache({.tokens = 1}, {kPlain, layer}); };
  EXPECT_REFUSED(with({.key_value_heads = 0}), "layer 1: there must be 1 to 4096 key/value heads");
  EXPECT_REFUSED(with({.key_value_heads = 4097}), "1 to 4096 key/value heads, got 4097");
  EXPECT_REFUSED(with({.key_size = 1 << 20}), "head size must be from 1 to 256");
  EXPECT_REFUSED(with({.key_size = 8, .value_size = 9}), "value size must be from 1 to 8");
  EXPECT_REFUSED(with({.window = 0}), "window must have 1 to");
  EXPECT_REFUSED(with({.window = 4, .sink_tokens = 4}), "must be 0 to 3, got 4");
  EXPECT_REFUSED(with({.sink_tokens = 1}), "sink tokens need a window");
  EXPECT_REFUSED(with({.codes = DType::e5m2}), "codes must be");

  EXPECT_REFUSED(with({.key_scales = {1}, .value_scales = {1}}), "scales need codes");
  EXPECT_REFUSED(with({.codes = DType::i8, .key_scales = {1}}), "both have scales");
  EXPECT_REFUSED(with({.latent = true, .codes = DType::i8, .key_scales = {1}, .value_scales = {1}}),
                 "take the keys' scales");
  EXPECT_REFUSED(with({.codes = DType::i8, .key_scales = {1, 1}, .value_scales = {1}}),
                 "one for each of 1 heads");
  for (const float scale : {0.0F, -1.0F, NAN, INFINITY, 1e-42F}) {
    EXPECT_REFUSED(with({.codes = DType::i8, .key_scales = {1}, .value_scales = {scale}}),
                   "finite and positive");
  }
}

TEST(KvCache, RefusesBadArguments) {
  KvCache cache = make_cache({.tokens = 10, .sequences = 2});
  append(cache, {5});
  EXPECT_REFUSED(cache.length(2), "from 0 to 1, but is 2");
  EXPECT_REFUSED(cache.pages(1), "from 0 to 0, but is 1");
  EXPECT_REFUSED(cache.release(-1), "from 0 to 1, but is -1");
  EXPECT_REFUSED(cache.fork(2, 0), "from 0 to 1, but is 2");
  EXPECT_REFUSED(cache.fork(0, 3), "from 0 to 1, but is 3");
  EXPECT_REFUSED(cache.truncate(0, 6), "holds 5 tokens");
  EXPECT_REFUSED(cache.reorder(std::vector<std::int64_t>{1}), "2 sequences needs a parent");
  EXPECT_REFUSED(cache.reorder(std::vector<std::int64_t>{1, 2}), "from 0 to 1, but is 2");

  Context context(cache.device());
  Context elsewhere(Device::cpu());
  using Path = std::vector<std::int32_t>;
  EXPECT_REFUSED(cache.keep_path(context, 0, 2, Path{0, 3}), "within the 3 tokens");
  EXPECT_REFUSED(cache.keep_path(context, 0, 2, Path{1, 1}), "must ascend");
  EXPECT_REFUSED(cache.keep_path(context, 0, 6, {}), "holds 5 tokens");
  EXPECT_REFUSED(cache.keep_path(elsewhere, 0, 2, {}), "but the context is on");
  EXPECT_EQ(cache.length(0), 5);
  EXPECT_EQ(cache.length(1), 0);
}

}  // namespace
}  // namespace narrowgauge::test
