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
        head_(head),
        row_bytes_(problem.heads.size * element_bytes(problem.dtype)) {}

  /// Where a token is, in bytes from the start of the keys or of the values.
  [[nodiscard]] std::int64_t offset(std::int64_t token) const { return slot(token) * row_bytes_; }

  /// Where a token is, in rows from the start of the keys or of the values.
  [[nodiscard]] std::int64_t slot(std::int64_t token) const {
    const std::int64_t page = pages_[token / page_tokens_];
    return (page * heads_ + head_) * page_tokens_ + token % page_tokens_;
  }

  [[nodiscard]] std::int64_t row_bytes() const { return row_bytes_; }

 private:
  const std::int32_t* pages_;
  std::int64_t page_tokens_;
  std::int64_t heads_;
  std::int64_t head_;
  std::int64_t row_bytes_;
};

/// A new token's index within its sequence.
[[nodiscard]] inline std::int64_t index_in_sequence(const BatchTables& batch, std::int64_t token) {
  const std::int32_t sequence = batch.sequence_of[token];
  return batch.cached[sequence] + token - batch.first_token[sequence];
}

/// Attention takes keys in blocks of up to this many.
inline constexpr std::int64_t kMaxBlockKeys = 64;

/// Where the block of keys that begins at `first` must end, so as not to cross a page.
[[nodiscard]] inline std::int64_t block_end(const Attend::Problem& problem, std::int64_t first) {
  return round_up(first + 1, std::min(kMaxBlockKeys, problem.cache.page_tokens));
}

/// The head size in whole strips.
[[nodiscard]] inline std::int64_t padded_size(const Attend::Problem& problem) {
  return round_up(problem.heads.size, kStripLanes);
}

using KeyBlockBuffer = std::array<float, kMaxBlockKeys * Heads::kMaxSize>;

/// Consecutive keys or values as fp32 rows of `padded_size`: in the cache if they are so already.
[[nodiscard]] inline const float* as_float_rows(const Attend::Problem& problem,
                                                const std::byte* rows, std::int64_t count,
                                                KeyBlockBuffer& buffer) {
  const std::int64_t size = problem.heads.size;
  const std::int64_t padded = padded_size(problem);
  if (problem.dtype == DType::f32 && size == padded) {
    return reinterpret_cast<const float*>(rows);
  }
  const Numbers all(rows, problem.dtype, count * size);
  for (std::int64_t row = 0; row < count; ++row) {
    widen(all.slice(row * size, size), &buffer[row * padded], padded);
  }
  return buffer.data();
}

/// One head of one token, in a matrix of queries or outputs.
[[nodiscard]] inline Numbers<std::byte> head_of(const Attend::Problem& problem,
                                                const Matrix& matrix, std::int64_t token,
                                                std::int64_t head) {
  const Heads& heads = problem.heads;
  return Numbers(matrix.row(token), problem.dtype, heads.query * heads.size)
      .slice(head * heads.size, heads.size);
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
