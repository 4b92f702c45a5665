#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "layers/cache_layer.h"
#include "layers/cache_ledger.h"
#include "layers/store_log.h"
#include "narrowgauge/context.h"
#include "narrowgauge/kv_cache.h"

namespace narrowgauge {

/// The memory of the pages that a ledger hands out. Batches share in owning it.
class KvCache::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(Device device, DType dtype, std::vector<CacheLayer> layers, const CacheOptions& options);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const std::vector<CacheLayer>& layers() const { return layers_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  [[nodiscard]] CacheLedger& ledger() { return ledger_; }
  [[nodiscard]] const CacheLedger& ledger() const { return ledger_; }
  [[nodiscard]] StoreLog& store_log() { return store_log_; }
  [[nodiscard]] const StoreLog& store_log() const { return store_log_; }

  /// Throws, naming `operation`, unless there is such a layer.
  void check_layer(std::string_view operation, std::int64_t layer) const;
  /// Likewise, unless the context is on the cache's device.
  void check_context(std::string_view operation, const Context& context) const;

  [[nodiscard]] const PagePool& pool_of(std::int64_t layer) const;
  [[nodiscard]] const CacheFormat& format(std::int64_t layer) const;
  [[nodiscard]] CachePages pages(std::int64_t layer) const;

  /// As `CacheLedger::grow`. Shared pages that are to be written are copied in stream order.
  void grow(Context& context, std::span<const CacheLedger::Growth> growths);

  void keep_path(Context& context, std::int64_t sequence, std::int64_t length,
                 std::span<const std::int32_t> path);

 private:
  struct Region {
    LayerLayout layout;
    std::int64_t offset = 0;
  };

  [[nodiscard]] std::byte* memory_of(std::int64_t layer) const;

  void upload_scales() const;
  [[nodiscard]] Tensor upload_strips(std::int64_t pool) const;

  void move(Context& context, const CacheLedger::Moves& moves) const;

  Device device_;
  DType dtype_;
  std::vector<CacheLayer> layers_;
  CacheLedger ledger_;
  StoreLog store_log_;
  std::vector<Region> regions_;
  std::int64_t bytes_ = 0;
  std::shared_ptr<void> memory_;
  /// For each pool, on the device: a row of bytes for each `CacheMove::Strip` of its layers.
  std::vector<Tensor> strips_;
};

}  // namespace narrowgauge
