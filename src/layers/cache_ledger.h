#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "layers/page_pool.h"
#include "narrowgauge/kv_cache.h"

namespace narrowgauge {

/// The sequences of a cache and their pages, without the memory. A copy can try out a step.
class CacheLedger {
 public:
  static constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;
  static constexpr std::int64_t kMaxSequences = std::int64_t{1} << 16;

  /// One or more new tokens of a sequence.
  struct Growth {
    std::int64_t sequence = 0;
    std::int64_t tokens = 0;
    /// The length for which their keys are rotated.
    std::int64_t rope_length = 0;
  };

  /// A sequence before it grows.
  struct Mark {
    std::int64_t sequence = 0;
    std::int64_t length = 0;
    std::int64_t rope_length = 0;
  };

  /// For each pool, what must be copied before its pages are next used.
  using Moves = std::vector<std::vector<CacheMove::Move>>;

  CacheLedger(std::span<const CacheLayer> layers, const CacheOptions& options);

  /// With the page size of a contiguous cache.
  [[nodiscard]] const CacheOptions& options() const { return options_; }
  [[nodiscard]] std::int64_t sequences() const { return options_.sequences; }
  /// Of one sequence.
  [[nodiscard]] std::int64_t max_length() const;

  [[nodiscard]] const std::vector<PagePool>& pools() const { return pools_; }
  [[nodiscard]] std::int64_t pool_of(std::int64_t layer) const { return pool_of_[layer]; }

  /// Counts the changes, each of which outdates the page tables that were taken before.
  [[nodiscard]] std::uint64_t version() const { return version_; }

  /// Throws unless there is such a sequence.
  [[nodiscard]] std::int64_t length(std::int64_t sequence) const;

  /// The length for which the sequence's latest keys were rotated.
  [[nodiscard]] std::int64_t rope_length(std::int64_t sequence) const {
    return sequences_[sequence].rope_length;
  }

  /// Throws if one sequence cannot get so long, however much is free.
  void check_length(std::int64_t sequence, std::int64_t length) const;

  /// Frees the pages behind all windows and lengthens distinct sequences, or throws and does
  /// neither.
  Moves grow(std::span<const Growth> growths);

  [[nodiscard]] Mark mark(std::int64_t sequence) const;
  /// Undoes growth. It empties the sequence if its window there has since been freed.
  void restore(const Mark& mark);

  // As in `KvCache`.
  void truncate(std::int64_t sequence, std::int64_t length);
  Moves keep_path(std::int64_t sequence, std::int64_t length, std::span<const std::int32_t> path);
  void fork(std::int64_t source, std::int64_t destination);
  void reorder(std::span<const std::int64_t> parents);

 private:
  struct Sequence {
    std::int64_t length = 0;
    std::int64_t rope_length = 0;
  };

  void check_sequence(std::int64_t sequence) const;
  [[nodiscard]] bool can_resume_at(std::int64_t sequence, std::int64_t length) const;
  /// Throws, naming `operation`, unless the sequence can be cut to this length.
  void check_cut(std::string_view operation, std::int64_t sequence, std::int64_t length) const;
  void cut(std::int64_t sequence, std::int64_t length);

  void free_behind_window(PagePool& pool) const;
  /// `subject` is what needs the pages, for the error.
  void check_room(const PagePool& pool, std::span<const PagePool::Write> writes,
                  std::string_view subject) const;
  [[nodiscard]] Moves claim(std::span<const PagePool::Write> writes);

  CacheOptions options_;
  std::vector<PagePool> pools_;
  std::vector<std::int64_t> pool_of_;
  std::vector<Sequence> sequences_;
  std::uint64_t version_ = 0;
};

}  // namespace narrowgauge
