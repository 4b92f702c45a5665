#include "layers/window_shift.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "layers/flag_bits.h"

namespace narrowgauge {
namespace {

std::int64_t index_in_sequence(const DeviceBatch& batch, std::int64_t row) {
  const std::int32_t sequence = batch.tables.sequence_of[row];
  const bool in_tree = batch.traits.custom == Mask::Custom::tree;
  return batch.tables.cached[sequence] +
         (in_tree ? batch.mask.depths[row] : row - batch.tables.first_token[sequence]);
}

/// A bit for each key. In a tree, a new token is a sink by its depth, and not by its slot.
std::vector<std::uint32_t> sink_bits(const Window& window, const DeviceBatch& batch,
                                     std::int64_t sequence) {
  std::vector<std::uint32_t> words(ceil_div(batch.traits.shape.max_keys, kWordBits));
  const std::int64_t cached = batch.tables.cached[sequence];
  for (std::int64_t key = 0; key < std::min(cached, window.sink_tokens); ++key) {
    set_bit(words, key);
  }
  const std::int64_t first_row = batch.tables.first_token[sequence];
  for (std::int64_t row = first_row; row < batch.tables.first_token[sequence + 1]; ++row) {
    if (index_in_sequence(batch, row) < window.sink_tokens) {
      set_bit(words, cached + row - first_row);
    }
  }
  return words;
}

}  // namespace

std::int64_t WindowShift::words(const BatchShape& shape) {
  return PackedBatch::kPositionAxes * shape.tokens +
         2 * shape.sequences * ceil_div(shape.max_keys, kWordBits);
}

void WindowShift::write(const Window& window, const DeviceBatch& batch,
                        std::span<std::int32_t> words) {
  const BatchShape& shape = batch.traits.shape;
  auto next = words.begin();
  for (std::int64_t entry = 0; entry < PackedBatch::kPositionAxes * shape.tokens; ++entry) {
    const std::int64_t index = index_in_sequence(batch, entry % shape.tokens);
    const std::int64_t lost = std::max<std::int64_t>(0, index + 1 - window.keys);
    *next++ = static_cast<std::int32_t>(batch.tables.positions[entry] - lost);
  }
  const std::int64_t row_words = ceil_div(shape.max_keys, kWordBits);
  auto sliding = next + shape.sequences * row_words;
  for (std::int64_t sequence = 0; sequence < shape.sequences; ++sequence) {
    const std::vector<std::uint32_t> sinks = sink_bits(window, batch, sequence);
    for (std::int64_t word = 0; word < row_words; ++word) {
      const std::uint32_t real =
          batch.traits.padded ? batch.mask.padding.row(sequence)[word] : ~std::uint32_t{0};
      *next++ = std::bit_cast<std::int32_t>(real & sinks[word]);
      *sliding++ = std::bit_cast<std::int32_t>(real & ~sinks[word]);
    }
  }
}

WindowShift WindowShift::at(const Window& window, const BatchShape& shape,
                            const std::int32_t* words) {
  const std::int64_t row_words = ceil_div(shape.max_keys, kWordBits);
  const auto* masks =
      reinterpret_cast<const std::uint32_t*>(words + PackedBatch::kPositionAxes * shape.tokens);
  return {.window = window,
          .positions = words,
          .sink_keys = {masks, row_words},
          .sliding_keys = {masks + shape.sequences * row_words, row_words}};
}

std::vector<Window> outgrown_windows(std::span<const CacheLayer> layers, const BatchShape& shape) {
  if (shape.max_keys > WindowShift::kMaxTokens) {
    return {};
  }
  std::vector<Window> windows;
  for (const CacheLayer& layer : layers) {
    const Window window = {.keys = layer.window.value_or(0), .sink_tokens = layer.sink_tokens};
    const auto matches = [&window](const Window& other) { return are_alike(window, other); };
    if (window.sink_tokens > 0 && shape.max_keys > window.keys &&
        std::ranges::none_of(windows, matches)) {
      windows.push_back(window);
    }
  }
  return windows;
}

}  // namespace narrowgauge
