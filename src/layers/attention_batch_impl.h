#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "layers/extra_tables.h"
#include "layers/kv_cache_impl.h"
#include "layers/layer_batch.h"
#include "layers/packed_batch.h"
#include "narrowgauge/attention_batch.h"

namespace narrowgauge {

class AttentionBatch::Impl {
 public:
  /// The layer that calls.
  struct Caller {
    std::string_view operation;
    /// What it would ask of a cache.
    const CacheLayer& needs;
    DType dtype = DType::f32;
    /// Its number in the cache, if there is one.
    std::int64_t layer = 0;
  };

  struct Request {
    BatchForm form = BatchForm::uncached;
    BatchSequences sequences;
    AttentionBatchOptions options;
    /// Null for an uncached batch.
    const KvCache::Impl* cache = nullptr;
    /// The same cache, if the batch appends to it.
    KvCache::Impl* appended = nullptr;
  };

  Impl(Context& context, const Request& request);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const BatchTraits& traits() const { return tables_.traits; }
  [[nodiscard]] const ExtraTables& extras() const { return extras_; }
  [[nodiscard]] const Collectives* context_ranks() const { return context_ranks_.get(); }
  /// Of all context ranks, padding included.
  [[nodiscard]] std::int64_t all_rows() const;
  [[nodiscard]] std::optional<DType> cache_dtype() const;
  /// If the batch has a cache, and that has the layer.
  [[nodiscard]] const CacheLayer& cache_layer(std::int64_t layer) const {
    return cache_->layers()[layer];
  }
  /// The same batch as an uncached one, if it brings whole prompts to a cache with a latent layer.
  [[nodiscard]] const std::optional<AttentionBatch>& without_cache() const {
    return without_cache_;
  }

  /// For the pages of an uncached batch. It is 0 for any other.
  [[nodiscard]] std::int64_t scratch_bytes(const Caller& caller) const;

  /// Throws unless the cache is unchanged, and its layer suits the caller. The codes are the
  /// cache's. An uncached batch has the caller's, with scales for each token, and its pages lie in
  /// `scratch`, which is aligned to 256 bytes, or null if only the traits and format are wanted.
  [[nodiscard]] LayerBatch view(const Caller& caller, std::byte* scratch = nullptr) const;

  /// Throws unless the layer has stored every token that the batch takes as cached. `view` must
  /// have accepted the caller.
  void check_stored(const Caller& caller) const;
  /// Tells the cache, if any, that the layer has stored the new tokens.
  void mark_stored(std::int64_t layer) const;

 private:
  /// A sequence of the cache that has new tokens.
  struct Entry {
    std::int64_t sequence = 0;
    std::int64_t cached = 0;
  };

  void append(Context& context, const PackedBatch& packed);
  [[nodiscard]] LayerLayout scratch_layout(const Caller& caller) const;

  Device device_;
  std::shared_ptr<Collectives> context_ranks_;
  std::shared_ptr<const KvCache::Impl> cache_;
  std::shared_ptr<KvCache::Impl> appended_;
  std::vector<Entry> entries_;
  std::uint64_t cache_version_ = 0;
  std::shared_ptr<void> memory_;
  DeviceBatch tables_;
  ExtraTables extras_;
  std::optional<AttentionBatch> without_cache_;
  LayerLayout::Pages scratch_pages_;
};

}  // namespace narrowgauge
