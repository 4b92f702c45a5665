#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "layers/kv_cache_impl.h"
#include "layers/layer_batch.h"
#include "narrowgauge/attention_batch.h"

namespace narrowgauge {

using BatchSequences = std::span<const AttentionBatch::Sequence>;

/// The tokens before a sequence's new ones. An uncached batch has no ledger.
[[nodiscard]] std::int64_t cached_tokens(const AttentionBatch::Sequence& sequence,
                                         const CacheLedger* ledger);

/// The keys that its masks have entries for.
[[nodiscard]] std::int64_t key_count(const AttentionBatch::Sequence& sequence, BatchForm form,
                                     const CacheLedger* ledger);

/// The sizes of an uncached batch's pages. Kernels read large ones in longer runs, but every
/// sequence takes a whole one.
struct ScratchPageTokens {
  static constexpr std::int64_t kSmall = 16;
  static constexpr std::int64_t kLarge = 64;

  /// The most sequences among which so many tokens get large pages.
  [[nodiscard]] static std::int64_t most_sequences(std::int64_t tokens) {
    return tokens / (kLarge / 2);
  }

  [[nodiscard]] static std::int64_t of(const BatchShape& shape) {
    return shape.sequences <= most_sequences(shape.tokens) ? kLarge : kSmall;
  }
};

/// A batch's tables in device memory.
struct DeviceBatch {
  BatchTraits traits = {};
  /// With the page table of the cache's first pool. Those of the others follow it.
  BatchTables tables = {};
  MaskTables mask = {};
  /// See `PackedBatch::extra`.
  const std::int32_t* extra = nullptr;

  [[nodiscard]] LayerBatch for_layer(const KvCache::Impl& cache, std::int64_t layer) const;
};

/// All of a batch's tables in one host buffer, so that one copy takes them to the device.
class PackedBatch {
 public:
  static constexpr int kPositionAxes = 3;

  /// The sequences must be sound, and outlive this. The cache is not changed yet.
  PackedBatch(BatchForm form, BatchSequences sequences, const CacheLedger* ledger,
              std::int64_t extra_words);

  /// The most that `bytes()` is without masks, for a batch of this shape or smaller.
  [[nodiscard]] static std::int64_t max_bytes(const BatchShape& shape, const CacheLedger& ledger,
                                              std::int64_t extra_words);

  [[nodiscard]] const BatchShape& shape() const { return traits_.shape; }
  [[nodiscard]] std::int64_t bytes() const { return std::ssize(std::as_bytes(std::span(words_))); }

  /// Of an uncached batch, whose sequences take them in order.
  [[nodiscard]] LayerLayout::Pages scratch_pages() const;

  /// Room for tables of the caller's own, which travel with the others.
  [[nodiscard]] std::span<std::int32_t> extra() {
    return std::span(words_).subspan(offsets_.extra);
  }

  /// Lengthens that room, and returns where in it the new words begin.
  std::int64_t add_extra(std::int64_t count);

  /// The tables where they are now, all but that of the pages.
  [[nodiscard]] DeviceBatch on_host() const;

  /// Lengthens the cache's sequences, or throws and leaves them as they are.
  void append_to(Context& context, KvCache::Impl& cache) const;

  /// With the pages that the sequences now have. `memory` has room for `bytes()`.
  [[nodiscard]] DeviceBatch upload(Context& context, std::byte* memory);

 private:
  /// Where each table begins, in words.
  struct Offsets {
    Offsets(const BatchTraits& traits, const CacheLedger* ledger);

    std::int64_t table_stride;
    std::int64_t padding_stride;
    std::int64_t custom_stride;

    std::int64_t first_token = 0;
    std::int64_t cached;
    std::int64_t lengths;
    std::int64_t prefix_lengths;
    std::int64_t sequence_of;
    std::int64_t positions;
    std::int64_t depths;
    std::int64_t padding;
    std::int64_t custom;
    std::int64_t page_tables;
    std::int64_t extra;
  };

  [[nodiscard]] DeviceBatch tables_at(const std::byte* memory) const;

  [[nodiscard]] std::span<std::int32_t> words(std::int64_t offset, std::int64_t count) {
    return std::span(words_).subspan(offset, count);
  }
  [[nodiscard]] std::span<std::uint32_t> bits(std::int64_t offset, std::int64_t count);

  // Of the sequence with this number in the batch, whose first token has this row.
  void pack_sequence(std::int32_t number, std::int64_t row);
  void pack_positions(std::int32_t number, std::int64_t row);
  void pack_tree(std::int32_t number, std::int64_t row);
  void pack_masks(std::int32_t number, std::int64_t row);

  void pack_page_tables();

  BatchSequences sequences_;
  const CacheLedger* ledger_;
  BatchTraits traits_;
  Offsets offsets_;
  std::vector<std::int32_t> words_;
};

}  // namespace narrowgauge
