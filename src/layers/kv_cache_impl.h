#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/matrix.h"
#include "narrowgauge/context.h"
#include "narrowgauge/kv_cache.h"
#include "ops/paged_cache.h"

namespace narrowgauge {

/// What a model needs of its cache.
struct CacheLayout {
  static constexpr std::int64_t kPageTokens = 64;

  Device device;
  DType dtype = DType::f32;
  std::int64_t layers = 0;
  Heads heads;

  /// Of one token's keys, or of its values, in one layer.
  [[nodiscard]] std::int64_t slot_bytes() const {
    return bytes_of(dtype, heads.key_value * heads.size);
  }
  [[nodiscard]] std::int64_t bytes_per_token() const { return 2 * layers * slot_bytes(); }

  bool operator==(const CacheLayout&) const = default;
};

/// A page has the same number in every layer, so one page table serves them all.
class KvCache::Impl {
 public:
  static constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;
  static constexpr std::int64_t kMaxSequences = std::int64_t{1} << 16;

  /// A sequence's own page that stands in for a shared one, and has yet to get its contents.
  struct PageCopy {
    std::int32_t source;
    std::int32_t destination;
  };

  Impl(const CacheLayout& layout, const CacheOptions& options);

  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t sequences() const { return std::ssize(sequences_); }
  [[nodiscard]] std::int64_t pages() const { return pages_; }
  [[nodiscard]] std::int64_t free_pages() const { return std::ssize(free_pages_); }
  [[nodiscard]] std::int64_t bytes() const { return 2 * layout_.layers * pool_bytes(); }
  [[nodiscard]] CachePages layer(std::int64_t index) const;

  [[nodiscard]] std::int64_t length(std::int64_t sequence) const;
  [[nodiscard]] std::span<const std::int32_t> pages_of(std::int64_t sequence) const;

  /// The length for which the sequence's latest keys were rotated.
  [[nodiscard]] std::int64_t rope_length(std::int64_t sequence) const {
    return sequences_[sequence].rope_length;
  }
  void set_rope_length(std::int64_t sequence, std::int64_t length) noexcept {
    sequences_[sequence].rope_length = length;
  }

  /// Makes room for more tokens, or throws and changes nothing. If the first would go to a shared
  /// page, the sequence gets another in its place.
  std::optional<PageCopy> extend(std::int64_t sequence, std::int64_t tokens);

  /// In every layer, in stream order.
  void copy_page(Context& context, const PageCopy& copy) const;

  /// Makes a sequence's last page the shared one again.
  void abandon(std::int64_t sequence, const PageCopy& copy) noexcept;

  /// To a length that the sequence has reached.
  void shrink(std::int64_t sequence, std::int64_t length) noexcept;

  void fork(std::int64_t source, std::int64_t destination);

 private:
  struct Sequence {
    std::int64_t length = 0;
    std::int64_t rope_length = 0;
    std::vector<std::int32_t> pages;
  };

  /// Of one layer's keys, or of its values.
  [[nodiscard]] std::int64_t pool_bytes() const;

  void check_sequence(std::int64_t sequence) const;
  [[nodiscard]] std::int32_t take_page() noexcept;
  void give_back(std::int32_t page) noexcept;

  CacheLayout layout_;
  std::int64_t pages_ = 0;
  std::shared_ptr<void> memory_;
  std::vector<Sequence> sequences_;
  /// For each page, how many sequences hold it.
  std::vector<std::int32_t> holders_;
  /// Taken from the back. Its capacity is always `pages_`, so giving pages back cannot fail.
  std::vector<std::int32_t> free_pages_;
};

/// Extensions of a cache that are undone unless they are committed.
class CacheTransaction {
 public:
  explicit CacheTransaction(KvCache::Impl& cache) : cache_(cache) {}
  CacheTransaction(const CacheTransaction&) = delete;
  CacheTransaction& operator=(const CacheTransaction&) = delete;
  ~CacheTransaction();

  void extend(std::int64_t sequence, std::int64_t tokens, std::int64_t rope_length);
  /// Fills the pages that stand in for shared ones. It must come before anything is written.
  void copy_pages(Context& context);
  void commit() { undo_.clear(); }

 private:
  struct Undo {
    std::int64_t sequence;
    std::int64_t length;
    std::int64_t rope_length;
    std::optional<KvCache::Impl::PageCopy> pending_copy = {};
  };

  KvCache::Impl& cache_;
  std::vector<Undo> undo_;
};

}  // namespace narrowgauge
