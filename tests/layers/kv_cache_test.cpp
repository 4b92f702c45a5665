#include <set>

#include "layers/kv_cache_impl.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

KvCache make_cache(const CacheOptions& options) {
  const CacheLayout layout = {.device = Device::reference(),
                              .dtype = DType::bf16,
                              .layers = 3,
                              .heads = {.query = 2, .key_value = 1, .size = 5}};
  return KvCache(std::make_unique<KvCache::Impl>(layout, options));
}

TEST(KvCache, HoldsItsTokensHoweverTheyAreSpread) {
  for (const std::vector<int>& lengths : {std::vector{192, 0, 0}, {1, 1, 190}, {65, 65, 62}}) {
    KvCache cache = make_cache({.tokens = 192, .sequences = 3});
    std::multiset<std::int32_t> pages;
    for (int sequence = 0; sequence < 3; ++sequence) {
      cache.impl().extend(sequence, lengths[sequence]);
      EXPECT_EQ(cache.length(sequence), lengths[sequence]);
      const auto own = cache.impl().pages_of(sequence);
      pages.insert(own.begin(), own.end());
    }
    for (const std::int32_t page : pages) {
      EXPECT_EQ(pages.count(page), 1U);
      EXPECT_LT(page, cache.impl().pages());
    }
  }
}

TEST(KvCache, ReusesPagesThatAreGivenBack) {
  KvCache cache = make_cache({.tokens = 128, .sequences = 2});
  cache.impl().extend(0, 192);
  EXPECT_REFUSED(cache.impl().extend(1, 1), "full");

  cache.truncate(0, 65);
  cache.impl().extend(1, 64);
  EXPECT_REFUSED(cache.impl().extend(1, 1), "full");

  cache.release(0);
  cache.impl().extend(1, 128);
  EXPECT_EQ(cache.length(0), 0);
  EXPECT_EQ(cache.length(1), 192);
}

TEST(KvCache, UndoesATransactionThatIsNotCommitted) {
  KvCache cache = make_cache({.tokens = 128});
  cache.impl().extend(0, 10);
  {
    CacheTransaction transaction(cache.impl());
    transaction.extend(0, 50, 500);
    transaction.extend(0, 50, 600);
  }
  EXPECT_EQ(cache.impl().rope_length(0), 0);
  EXPECT_EQ(cache.length(0), 10);
  EXPECT_EQ(cache.impl().pages_of(0).size(), 1U);
}

TEST(KvCache, SharesPagesUntilOneIsWritten) {
  KvCache cache = make_cache({.tokens = 192, .sequences = 3});
  KvCache::Impl& pool = cache.impl();
  const auto used = [&] { return pool.pages() - pool.free_pages(); };
  pool.extend(0, 130);
  pool.extend(1, 10);
  cache.fork(0, 1);
  cache.fork(0, 2);
  cache.fork(2, 2);
  EXPECT_EQ(cache.length(1), 130);
  EXPECT_EQ(used(), 3);

  {
    CacheTransaction transaction(pool);
    transaction.extend(0, 1, 131);
    transaction.extend(1, 1, 131);
    EXPECT_EQ(used(), 5);
    EXPECT_REFUSED(transaction.extend(2, 64, 194), "full");
  }
  EXPECT_EQ(used(), 3);

  EXPECT_TRUE(pool.extend(0, 1));
  EXPECT_TRUE(pool.extend(1, 1));
  EXPECT_FALSE(pool.extend(2, 1));
  cache.release(0);
  cache.release(1);
  EXPECT_EQ(used(), 3);
  cache.release(2);
  EXPECT_EQ(used(), 0);
}

TEST(KvCache, AlignsEveryPool) {
  const KvCache cache = make_cache({.tokens = 1});
  for (int layer = 0; layer < 3; ++layer) {
    const CachePages pools = cache.impl().layer(layer);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pools.keys) % 256, 0U);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pools.values) % 256, 0U);
  }
}

TEST(KvCache, RefusesBadArguments) {
  EXPECT_REFUSED(make_cache({.tokens = 0}), "tokens must be from 1");
  EXPECT_REFUSED(make_cache({.tokens = std::int64_t{1} << 62}), "tokens must be from 1");
  EXPECT_REFUSED(make_cache({.tokens = 1, .sequences = 0}), "sequences must be from 1");

  KvCache cache = make_cache({.tokens = 1, .sequences = 2});
  EXPECT_REFUSED(cache.length(2), "from 0 to 1, but is 2");
  EXPECT_REFUSED(cache.release(-1), "from 0 to 1, but is -1");
  EXPECT_REFUSED(cache.fork(2, 0), "from 0 to 1, but is 2");
  EXPECT_REFUSED(cache.fork(0, 3), "from 0 to 1, but is 3");
  EXPECT_REFUSED(cache.truncate(0, 1), "holds 0 tokens");
}

}  // namespace
}  // namespace narrowgauge::test
