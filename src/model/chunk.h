#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layers/cache_ledger.h"
#include "narrowgauge/model.h"
#include "ops/paged_cache.h"

namespace narrowgauge {

/// Consecutive new tokens of one sequence.
struct Run {
  std::int64_t sequence = 0;
  /// The tokens of the sequence before these.
  std::int64_t cached = 0;
  std::span<const std::int32_t> tokens;
  /// The length for which all of the sequence's part of the batch is rotated.
  std::int64_t rope_length = 0;
  /// Whether that part ends here.
  bool is_last = true;
};

/// The part of a batch that goes through the layers together.
using Chunk = std::vector<Run>;

/// The most tokens of a chunk: enough to keep the device's products busy, and few enough to bound
/// scratch.
[[nodiscard]] inline std::int64_t chunk_tokens(Device device) {
  return device.is_host() ? 512 : 4096;
}

[[nodiscard]] BatchShape shape_of(const Chunk& chunk);

/// The length for which a sequence's new tokens are rotated. The cache does not hold them yet.
[[nodiscard]] std::int64_t rope_length(const Batch::Sequence& sequence, const CacheLedger& ledger);

/// Splits a batch, in order, before the cache grows for it. No run is empty.
[[nodiscard]] std::vector<Chunk> split_batch(const Batch& batch, const CacheLedger& ledger);

/// Throws unless the cache has room for each chunk after those before it.
void check_room(std::span<const Chunk> chunks, const CacheLedger& ledger);

}  // namespace narrowgauge
