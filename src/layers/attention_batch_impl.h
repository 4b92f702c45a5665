#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "layers/kv_cache_impl.h"
#include "layers/layer_batch.h"
#include "layers/packed_batch.h"
#include "layers/vision_rows.h"
#include "layers/window_shift.h"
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

  /// Between padded rows and packed ones, in device memory.
  struct Padding {
    std::int64_t padded_tokens = 0;
    /// `[tokens]`: each token's padded row.
    const std::int32_t* padded_rows = nullptr;
    /// `[sequences x padded_tokens]`: each padded row's token, or the number of tokens for none.
    const std::int32_t* packed_rows = nullptr;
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
  [[nodiscard]] const std::optional<Padding>& padding() const { return padding_; }
  [[nodiscard]] const std::optional<VisionRows>& vision() const { return vision_; }
  /// Empty unless the batch appends to a cache with this window, and has outgrown it.
  [[nodiscard]] std::optional<WindowShift> window_shift(const Window& window) const;
  [[nodiscard]] std::optional<DType> cache_dtype() const;
  /// If the batch has a cache, and that has the layer.
  [[nodiscard]] const CacheLayer& cache_layer(std::int64_t layer) const {
    return cache_->layers()[layer];
  }
  /// The same batch as an uncached one, if it brings whole prompts to a cache with a latent layer.
  [[nodiscard]] const std::optional<AttentionBatch>& without_cache() const {
    return without_cache_;
  }
  /// Of an uncached batch: `lengths()` in device memory.
  [[nodiscard]] const std::int32_t* token_counts() const { return token_counts_; }
  /// The new tokens of each sequence.
  [[nodiscard]] std::span<const std::int64_t> lengths() const { return lengths_; }

  /// For the pages of an uncached batch. It is 0 for any other.
  [[nodiscard]] std::int64_t scratch_bytes(const Caller& caller) const;

  /// Throws unless the cache is unchanged, and its layer suits the caller. The codes are the
  /// cache's. An uncached batch has the caller's, with scales for each token, and its pages lie in
  /// `scratch`, which is aligned to 256 bytes, or null if only the traits and format are wanted.
  [[nodiscard]] LayerBatch view(const Caller& caller, std::byte* scratch = nullptr) const;

 private:
  [[nodiscard]] LayerLayout scratch_layout(const Caller& caller) const;

  Device device_;
  std::shared_ptr<const KvCache::Impl> cache_;
  std::uint64_t cache_version_ = 0;
  std::shared_ptr<void> memory_;
  DeviceBatch tables_;
  std::optional<Padding> padding_;
  std::optional<VisionRows> vision_;
  std::vector<WindowShift> shifts_;
  std::optional<AttentionBatch> without_cache_;
  const std::int32_t* token_counts_ = nullptr;
  std::vector<std::int64_t> lengths_;
  std::int64_t scratch_pages_ = 0;
};

}  // namespace narrowgauge
