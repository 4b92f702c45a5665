#include <algorithm>

#include "core/matrix.h"
#include "layers/attention_batch_impl.h"
#include "support/data.h"
#include "support/expect.h"

// Random schedules on a cache, beside a naive one that is a list of stamps for each sequence.
namespace narrowgauge::test {
namespace {

constexpr std::int64_t kSequences = 4;
constexpr std::int64_t kBatchTokens = 60;
constexpr std::int64_t kRewindTokens = 7;

const std::vector<CacheLayer> kLayers = {
    {.key_value_heads = 2, .key_size = 3, .value_size = 2},
    {.key_value_heads = 1, .key_size = 2, .window = 1},
    {.key_value_heads = 3, .key_size = 8, .codes = DType::i8, .window = 40, .sink_tokens = 18},
    {.key_value_heads = 1, .key_size = 5, .value_size = 2, .latent = true, .window = 33},
    {.key_value_heads = 1, .key_size = 1, .window = 33},
};

/// The first and last words of all that a layer stores of a token, as a kernel would find them.
std::vector<std::int32_t*> words_of(const CacheLayer& layer, const LayerBatch& batch,
                                    std::int64_t sequence, std::int64_t token) {
  const std::int64_t page_tokens = batch.format.page_tokens;
  const std::int64_t page =
      batch.tables.page_table[sequence * batch.tables.table_stride + token / page_tokens];
  std::vector<std::int32_t*> words;
  const auto add = [&](void* plane, std::int64_t slot_bytes) {
    for (std::int64_t head = 0; head < layer.key_value_heads; ++head) {
      const std::int64_t slot =
          (page * layer.key_value_heads + head) * page_tokens + token % page_tokens;
      words.push_back(static_cast<std::int32_t*>(plane) + slot * slot_bytes / 4);
      words.push_back(static_cast<std::int32_t*>(plane) + (slot + 1) * slot_bytes / 4 - 1);
    }
  };
  const DType element = batch.format.element(DType::f32);
  add(batch.cache.keys, bytes_of(element, layer.key_size));
  if (!layer.latent) {
    add(batch.cache.values, bytes_of(element, layer.value_size.value_or(layer.key_size)));
  }
  if (layer.codes) {
    add(batch.cache.key_scales, 4);
    add(batch.cache.value_scales, 4);
  }
  return words;
}

class Schedule {
 public:
  Schedule(const CacheOptions& options, std::uint64_t seed)
      : options_(options), random_(seed), cache_(Device::cpu(), DType::f32, kLayers, options) {}

  int refusals = 0;

  void run(int rounds) {
    for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
      SCOPED_TRACE(round);
      append();
      rearrange(random_.below(kSequences));
      expect_same_contents();
    }
    for (std::int64_t sequence = 0; sequence < kSequences; ++sequence) {
      cache_.release(sequence);
    }
    for (const PagePool& pool : cache_.impl().ledger().pools()) {
      EXPECT_EQ(pool.free_pages(), pool.pages());
    }
  }

 private:
  struct Naive {
    std::vector<std::int32_t> stamps;
    /// The least length that it is promised to be cut to.
    std::int64_t floor = 0;

    [[nodiscard]] std::int64_t length() const { return std::ssize(stamps); }
  };

  static LayerBatch view(const AttentionBatch& batch, std::int64_t layer) {
    return batch.impl().view({.operation = "test", .needs = kLayers[layer], .layer = layer});
  }

  /// Whether the options promise room for these.
  [[nodiscard]] bool must_fit(const AttentionBatch::Sequences& sequences) const {
    std::int64_t total = 0;
    std::int64_t longest = 0;
    for (const AttentionBatch::Sequence& sequence : sequences) {
      total += naive_[sequence.index].length() + sequence.tokens;
      longest = std::max(longest, naive_[sequence.index].length() + sequence.tokens);
    }
    return (options_.contiguous ? longest : total) <= options_.tokens;
  }

  void append() {
    AttentionBatch::Sequences sequences;
    std::int64_t room = kBatchTokens;
    for (const std::int32_t index : random_.permutation(kSequences)) {
      const std::int64_t most = random_.below(2) == 0 ? room : std::min<std::int64_t>(room, 1);
      sequences.push_back({.index = index, .tokens = random_.below(most + 1)});
      room -= sequences.back().tokens;
    }
    try {
      stamp(AttentionBatch::appending(context_, cache_, sequences), sequences);
    } catch (const InvalidArgument& error) {
      EXPECT_FALSE(must_fit(sequences)) << error.what();
      ++refusals;
    }
  }

  void stamp(const AttentionBatch& batch, const AttentionBatch::Sequences& sequences) {
    for (std::int64_t number = 0; number < kSequences; ++number) {
      Naive& naive = naive_[sequences[number].index];
      const std::int64_t cached = naive.length();
      if (batch.tokens() > 0) {
        naive.floor = std::max(naive.floor, cached - kRewindTokens);
      }
      for (std::int64_t token = cached; token < cached + sequences[number].tokens; ++token) {
        naive.stamps.push_back(++last_stamp_);
        for (std::int64_t layer = 0; layer < std::ssize(kLayers); ++layer) {
          for (std::int32_t* word : words_of(kLayers[layer], view(batch, layer), number, token)) {
            *word = last_stamp_;
          }
        }
      }
    }
  }

  void rearrange(std::int64_t sequence) {
    Naive& naive = naive_[sequence];
    const std::int64_t length = naive.floor + random_.below(naive.length() - naive.floor + 1);
    const int choice = random_.below(16);
    if (choice == 0) {
      cache_.release(sequence);
      naive = {};
    } else if (choice < 3) {
      cache_.truncate(sequence, length);
      naive.stamps.resize(length);
    } else if (choice < 5) {
      const std::int64_t source = random_.below(kSequences);
      cache_.fork(source, sequence);
      naive = naive_[source];
    } else if (choice < 7) {
      reorder();
    } else if (choice < 11) {
      keep_path(sequence, length);
    }
  }

  void reorder() {
    std::vector<std::int64_t> parents;
    std::vector<Naive> gathered;
    for (const std::int32_t parent : random_.indices(kSequences, kSequences)) {
      parents.push_back(parent);
      gathered.push_back(naive_[parent]);
    }
    cache_.reorder(parents);
    naive_ = gathered;
  }

  void keep_path(std::int64_t sequence, std::int64_t length) {
    const std::vector<std::int32_t>& stamps = naive_[sequence].stamps;
    std::vector<std::int32_t> kept(stamps.begin(), stamps.begin() + length);
    std::vector<std::int32_t> path;
    for (std::int32_t token = 0; length + token < std::ssize(stamps); ++token) {
      if (random_.below(2) == 0) {
        path.push_back(token);
        kept.push_back(stamps[length + token]);
      }
    }
    try {
      cache_.keep_path(context_, sequence, length, path);
      naive_[sequence].stamps = kept;
    } catch (const InvalidArgument& error) {
      // It may have to copy shared pages.
      EXPECT_TRUE(std::string_view(error.what()).starts_with("cache: it is full")) << error.what();
    }
  }

  /// Of all that a sequence's next token would see.
  void expect_same_contents() {
    for (std::int64_t sequence = 0; sequence < kSequences; ++sequence) {
      const Naive& naive = naive_[sequence];
      ASSERT_EQ(cache_.length(sequence), naive.length());
      const auto batch = AttentionBatch::reading(context_, cache_, {{.index = sequence}});
      for (std::int64_t index = 0; index < std::ssize(kLayers); ++index) {
        const CacheLayer& layer = kLayers[index];
        const LayerBatch tables = view(batch, index);
        for (std::int64_t token = 0; token < naive.length(); ++token) {
          if (layer.window && token >= layer.sink_tokens &&
              naive.length() - token >= *layer.window - layer.sink_tokens) {
            continue;
          }
          for (const std::int32_t* word : words_of(layer, tables, 0, token)) {
            ASSERT_EQ(*word, naive.stamps[token]) << "layer " << index << ", token " << token;
          }
        }
      }
    }
  }

  CacheOptions options_;
  Random random_;
  Context context_{Device::cpu()};
  KvCache cache_;
  std::vector<Naive> naive_{kSequences};
  std::int32_t last_stamp_ = 0;
};

/// Returns how many batches did not fit.
int run_schedules(std::int64_t tokens, bool contiguous = false) {
  int refusals = 0;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    Schedule schedule({.tokens = tokens,
                       .sequences = kSequences,
                       .page_tokens = 16,
                       .contiguous = contiguous,
                       .batch_tokens = kBatchTokens,
                       .rewind_tokens = kRewindTokens},
                      seed);
    schedule.run(150);
    refusals += schedule.refusals;
  }
  return refusals;
}

TEST(CacheSchedules, NeverRunOutOfTheWindowsPages) {
  EXPECT_EQ(run_schedules(40'000), 0);
}

TEST(CacheSchedules, LoseNothingToAFullCache) {
  EXPECT_GT(run_schedules(400), 0);
}

TEST(CacheSchedules, LoseNothingInAContiguousCache) {
  EXPECT_GT(run_schedules(150, /*contiguous=*/true), 0);
}

}  // namespace
}  // namespace narrowgauge::test
