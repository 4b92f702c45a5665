#include "model/chunk.h"

#include <algorithm>

namespace narrowgauge {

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

std::int64_t rope_length(const Batch::Sequence& sequence, const CacheLedger& ledger) {
  return std::max(sequence.planned_length,
                  ledger.length(sequence.index) + std::ssize(sequence.tokens));
}

std::vector<Chunk> split_batch(const Batch& batch, const CacheLedger& ledger) {
  std::vector<Chunk> chunks;
  std::int64_t room = 0;
  for (const Batch::Sequence& sequence : batch.sequences) {
    const std::int64_t total = std::ssize(sequence.tokens);
    for (std::int64_t done = 0; done < total;) {
      if (room == 0) {
        chunks.emplace_back();
        room = ledger.options().batch_tokens;
      }
      const std::int64_t count = std::min(room, total - done);
      chunks.back().push_back({
          .sequence = sequence.index,
          .cached = ledger.length(sequence.index) + done,
          .tokens = sequence.tokens.subspan(done, count),
          .rope_length = rope_length(sequence, ledger),
          .is_last = done + count == total,
      });
      done += count;
      room -= count;
    }
  }
  return chunks;
}

void check_room(std::span<const Chunk> chunks, const CacheLedger& ledger) {
  CacheLedger trial = ledger;
  for (const Chunk& chunk : chunks) {
    std::vector<CacheLedger::Growth> growths;
    for (const Run& run : chunk) {
      growths.push_back({.sequence = run.sequence, .tokens = std::ssize(run.tokens)});
    }
    trial.grow(growths);
  }
}

}  // namespace narrowgauge
