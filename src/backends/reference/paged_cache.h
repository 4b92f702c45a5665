#pragma once

#include <cstdint>

#include "ops/paged_cache.h"

namespace narrowgauge::reference {

/// How many tokens of its sequence come before a row of the batch.
[[nodiscard]] inline std::int64_t index_in_sequence(const BatchTables& batch, std::int64_t row) {
  const std::int32_t sequence = batch.sequence_of[row];
  return batch.cached[sequence] + row - batch.first_token[sequence];
}

/// One token of one key/value head of one sequence.
struct CacheEntry {
  std::int64_t sequence = 0;
  std::int64_t head = 0;
  std::int64_t token = 0;
};

/// Its row among the keys or the values, and the index of its scale.
struct CacheSlot {
  std::int64_t row = 0;
  std::int64_t scale = 0;
};

/// `problem` is that of `Attend` or of `CacheAppend`.
template <class Problem>
[[nodiscard]] CacheSlot slot_of(const Problem& problem, const BatchTables& batch,
                                const CacheEntry& entry) {
  const std::int64_t page_tokens = problem.cache.page_tokens;
  const std::int64_t page =
      batch.page_table[entry.sequence * batch.table_stride + entry.token / page_tokens];
  const std::int64_t row =
      (page * problem.heads.key_value + entry.head) * page_tokens + entry.token % page_tokens;
  return {.row = row, .scale = problem.cache.token_scales ? row : entry.head};
}

}  // namespace narrowgauge::reference
