#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "layers/kv_cache_impl.h"
#include "narrowgauge/model.h"

namespace narrowgauge {

/// Consecutive new tokens of one sequence.
struct Run {
  std::int64_t sequence = 0;
  /// The tokens of the sequence before these.
  std::int64_t cached = 0;
  std::span<const std::int32_t> tokens;
  /// Whether the sequence's part of the batch ends here.
  bool is_last = true;
};

/// The part of a batch that goes through the layers together.
using Chunk = std::vector<Run>;

[[nodiscard]] BatchShape shape_of(const Chunk& chunk);

/// The length for which a sequence's new tokens are rotated. The cache does not hold them yet.
[[nodiscard]] std::int64_t rope_length(const Batch::Sequence& sequence, const KvCache::Impl& cache);

/// Splits a batch, in order, before the cache is extended for it. No run is empty.
[[nodiscard]] std::vector<Chunk> split_batch(const Batch& batch, const KvCache::Impl& cache,
                                             std::int64_t max_tokens);

/// A chunk as kernels see it: tables in device memory.
struct ChunkTables {
  BatchTables batch;
  const std::int32_t* tokens = nullptr;
  /// The rows at which a sequence's part of the batch ends.
  const std::int32_t* last_rows = nullptr;
};

/// All of a chunk's tables in one host buffer, so that one copy takes them to the device.
class PackedChunk {
 public:
  /// The cache must have been extended for the chunk.
  PackedChunk(const Chunk& chunk, const KvCache::Impl& cache);

  /// The most that `bytes()` can hold for a chunk of this shape or smaller.
  [[nodiscard]] static std::int64_t max_bytes(const BatchShape& shape);

  [[nodiscard]] const BatchShape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t last_row_count() const { return last_row_count_; }
  [[nodiscard]] std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(words_));
  }

  /// The tables within a copy of `bytes()`.
  [[nodiscard]] ChunkTables tables_at(const std::byte* copy) const;

 private:
  BatchShape shape_;
  std::int64_t last_row_count_ = 0;
  std::vector<std::int32_t> words_;
};

}  // namespace narrowgauge
