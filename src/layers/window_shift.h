#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layers/packed_batch.h"
#include "narrowgauge/kv_cache.h"

// StreamingLLM rotates tokens for their rank in the window. Queries and sliding keys move alike, so
// their scores stay, and cached keys need not be turned again. Only the sink tokens come closer:
// they meet a second query, rotated for its rank, and the two results are merged.
namespace narrowgauge {

/// What that takes, in device memory.
struct WindowShift {
  /// Of a sequence. Keys are rotated for their index, and an fp32 angle is then good to 1/32.
  static constexpr std::int64_t kMaxTokens = std::int64_t{1} << 20;

  Window window = {};
  /// As in `BatchTables`, less the keys that each token's window has lost.
  const std::int32_t* positions = nullptr;
  /// For `MaskTables::padding`. Between them they let through what the batch's own padding does.
  BitRows sink_keys = {};
  BitRows sliding_keys = {};

  /// Of the three tables, one after another.
  [[nodiscard]] static std::int64_t words(const BatchShape& shape);

  /// From a batch's other tables, on the host.
  static void write(const Window& window, const DeviceBatch& batch, std::span<std::int32_t> words);

  /// From where those words have been put.
  [[nodiscard]] static WindowShift at(const Window& window, const BatchShape& shape,
                                      const std::int32_t* words);
};

/// Whether they keep the same keys.
[[nodiscard]] inline bool are_alike(const Window& one, const Window& other) {
  return one.keys == other.keys && one.sink_tokens == other.sink_tokens;
}

/// The distinct windows with sink tokens that are shorter than some sequence. There are none
/// if one is too long to be shifted.
[[nodiscard]] std::vector<Window> outgrown_windows(std::span<const CacheLayer> layers,
                                                   const BatchShape& shape);

}  // namespace narrowgauge
