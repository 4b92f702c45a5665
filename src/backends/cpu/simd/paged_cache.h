#pragma once

#include "backends/cpu/simd/numbers.h"
#include "ops/attention.h"
#include "ops/cache_append.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// One sequence's part of one key/value head of the cache.
class PagedHead {
 public:
  /// `problem` is that of `Attend` or of `CacheAppend`.
  template <class Problem>
  PagedHead(const Problem& problem, const BatchTables& batch, std::int64_t sequence,
            std::int64_t head)
      : pages_(batch.page_table + sequence * batch.table_stride),
        page_tokens_(problem.cache.page_tokens),
        heads_(problem.heads.key_value),
        head_(head) {}

  /// Where a token is, in rows from the start of the keys or of the values.
  [[nodiscard]] std::int64_t slot(std::int64_t token) const {
    const std::int64_t page = pages_[token / page_tokens_];
    return (page * heads_ + head_) * page_tokens_ + token % page_tokens_;
  }

 private:
  const std::int32_t* pages_;
  std::int64_t page_tokens_;
  std::int64_t heads_;
  std::int64_t head_;
};

/// A new token's index within its sequence.
[[nodiscard]] inline std::int64_t index_in_sequence(const BatchTables& batch, std::int64_t token) {
  const std::int32_t sequence = batch.sequence_of[token];
  return batch.cached[sequence] + token - batch.first_token[sequence];
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
