#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "narrowgauge/kv_cache.h"
#include "ops/cache_move.h"
#include "ops/mask.h"

namespace narrowgauge {

/// Who holds which pages, in the layers of a cache that have one window or none. A page has the
/// same number in all of those, so one page table serves them.
class PagePool {
 public:
  /// The tokens `[first, end)` of a sequence, which are to be written.
  struct Write {
    std::int64_t sequence = 0;
    std::int64_t first = 0;
    std::int64_t end = 0;
  };

  /// Only the mask's window and sink tokens count. A contiguous cache's options give its page size.
  PagePool(const Mask& mask, const CacheOptions& options);

  /// The pages of a pool without a window.
  [[nodiscard]] static std::int64_t full_size(const CacheOptions& options);

  [[nodiscard]] const Mask& mask() const { return mask_; }
  [[nodiscard]] std::int64_t pages() const { return pages_; }
  [[nodiscard]] std::int64_t free_pages() const {
    return pages_ - std::ssize(holders_) + returned_count_;
  }

  /// The token must not lie in a freed page.
  [[nodiscard]] CacheMove::Slot slot_of(std::int64_t sequence, std::int64_t token) const;

  /// Leaves the entries of freed pages alone.
  void write_table(std::int64_t sequence, std::int32_t* table) const;

  /// The free pages that it takes to claim all of these, which are for distinct sequences.
  [[nodiscard]] std::int64_t needed_for(std::span<const Write> writes) const;

  /// Gives a sequence of this length pages of its own for a write, and adds the moves that fill
  /// those which stand in for shared ones.
  void claim(const Write& write, std::int64_t length, std::vector<CacheMove::Move>& moves);

  /// Frees the pages that no token from this index on sees.
  void free_behind(std::int64_t sequence, std::int64_t index);

  /// Whether the sequence still has all that the token at this index sees.
  [[nodiscard]] bool can_resume_at(std::int64_t sequence, std::int64_t index) const;

  /// To a length at which it can resume.
  void shrink(std::int64_t sequence, std::int64_t length);

  void fork(std::int64_t source, std::int64_t destination);
  void reorder(std::span<const std::int64_t> parents);

 private:
  struct Holding {
    /// Those of the sink tokens, and those after the freed ones.
    std::vector<std::int32_t> pages;
    std::int64_t freed = 0;
  };

  [[nodiscard]] std::int64_t pages_for(std::int64_t tokens) const;

  /// Where an entry of the page table is among a holding's pages.
  [[nodiscard]] std::int64_t place_of(const Holding& holding, std::int64_t entry) const;

  [[nodiscard]] std::int32_t take();
  void hold(std::span<const std::int32_t> pages);
  void give_back(std::span<const std::int32_t> pages);

  Mask mask_;
  std::int64_t page_tokens_;
  std::int64_t sink_pages_;
  std::int64_t pages_;
  std::vector<Holding> holdings_;
  /// For each page that has ever been taken, how many sequences hold it. It grows with use, so that
  /// a cache that is too large to allocate costs nothing first.
  std::vector<std::int32_t> holders_;
  /// A stack of the `returned_count_` of those that are free again, with room for all.
  std::vector<std::int32_t> returned_;
  std::int64_t returned_count_ = 0;
};

}  // namespace narrowgauge
