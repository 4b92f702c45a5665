#include "model/chunk.h"

#include <algorithm>
#include <numeric>

namespace narrowgauge {
namespace {

/// Where each table begins, in words.
struct Offsets {
  explicit Offsets(const BatchShape& shape)
      : table_stride(ceil_div(shape.max_keys, CacheLayout::kPageTokens)),
        positions(tokens + shape.tokens),
        sequence_of(positions + shape.tokens),
        first_token(sequence_of + shape.tokens),
        cached(first_token + shape.sequences + 1),
        lengths(cached + shape.sequences),
        last_rows(lengths + shape.sequences),
        page_table(last_rows + shape.sequences),
        end(page_table + shape.sequences * table_stride) {}

  std::int64_t table_stride;
  std::int64_t tokens = 0;
  std::int64_t positions;
  std::int64_t sequence_of;
  std::int64_t first_token;
  std::int64_t cached;
  std::int64_t lengths;
  std::int64_t last_rows;
  std::int64_t page_table;
  std::int64_t end;
};

}  // namespace

BatchShape shape_of(const Chunk& chunk) {
  BatchShape shape = {.sequences = std::ssize(chunk)};
  for (const Run& run : chunk) {
    const std::int64_t count = std::ssize(run.tokens);
    shape.tokens += count;
    shape.max_new_tokens = std::max(shape.max_new_tokens, count);
    shape.max_keys = std::max(shape.max_keys, run.cached + count);
  }
  return shape;
}

std::int64_t rope_length(const Batch::Sequence& sequence, const KvCache::Impl& cache) {
  return std::max(sequence.planned_length,
                  cache.length(sequence.index) + std::ssize(sequence.tokens));
}

std::vector<Chunk> split_batch(const Batch& batch, const KvCache::Impl& cache,
                               std::int64_t max_tokens) {
  std::vector<Chunk> chunks;
  std::int64_t room = 0;
  for (const Batch::Sequence& sequence : batch.sequences) {
    const std::int64_t total = std::ssize(sequence.tokens);
    for (std::int64_t done = 0; done < total;) {
      if (room == 0) {
        chunks.emplace_back();
        room = max_tokens;
      }
      const std::int64_t count = std::min(room, total - done);
      chunks.back().push_back({
          .sequence = sequence.index,
          .cached = cache.length(sequence.index) + done,
          .tokens = sequence.tokens.subspan(done, count),
          .is_last = done + count == total,
      });
      done += count;
      room -= count;
    }
  }
  return chunks;
}

PackedChunk::PackedChunk(const Chunk& chunk, const KvCache::Impl& cache) : shape_(shape_of(chunk)) {
  const Offsets offsets(shape_);
  words_.resize(offsets.end);
  std::int32_t* words = words_.data();

  std::int32_t row = 0;
  for (std::int32_t index = 0; index < shape_.sequences; ++index) {
    const Run& run = chunk[index];
    const auto count = static_cast<std::int32_t>(run.tokens.size());
    const auto cached = static_cast<std::int32_t>(run.cached);

    std::ranges::copy(run.tokens, words + offsets.tokens + row);
    std::iota(words + offsets.positions + row, words + offsets.positions + row + count, cached);
    std::fill_n(words + offsets.sequence_of + row, count, index);
    row += count;

    words[offsets.first_token + index + 1] = row;
    words[offsets.cached + index] = cached;
    words[offsets.lengths + index] = static_cast<std::int32_t>(cache.rope_length(run.sequence));
    if (run.is_last) {
      words[offsets.last_rows + last_row_count_++] = row - 1;
    }
    const std::int64_t pages = ceil_div(cached + count, CacheLayout::kPageTokens);
    std::ranges::copy(cache.pages_of(run.sequence).first(pages),
                      words + offsets.page_table + index * offsets.table_stride);
  }
}

std::int64_t PackedChunk::max_bytes(const BatchShape& shape) {
  return bytes_of(DType::i32, Offsets(shape).end);
}

ChunkTables PackedChunk::tables_at(const std::byte* copy) const {
  const Offsets offsets(shape_);
  const auto* words = reinterpret_cast<const std::int32_t*>(copy);
  return {
      .batch =
          {
              .first_token = words + offsets.first_token,
              .cached = words + offsets.cached,
              .sequence_of = words + offsets.sequence_of,
              .positions = words + offsets.positions,
              .lengths = words + offsets.lengths,
              .page_table = words + offsets.page_table,
              .table_stride = offsets.table_stride,
          },
      .tokens = words + offsets.tokens,
      .last_rows = words + offsets.last_rows,
  };
}

}  // namespace narrowgauge
