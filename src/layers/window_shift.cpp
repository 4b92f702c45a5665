#include "layers/window_shift.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kWordBits = 32;

/// Those bits of a word of a mask that stand for its first `keys`.
std::uint32_t bits_of_first(std::int64_t keys, std::int64_t word) {
  const std::int64_t count = std::clamp<std::int64_t>(keys - word * kWordBits, 0, kWordBits);
  return static_cast<std::uint32_t>((std::uint64_t{1} << count) - 1);
}

std::int64_t index_in_sequence(const DeviceBatch& batch, std::int64_t row) {
  const std::int32_t sequence = batch.tables.sequence_of[row];
  const bool in_tree = batch.traits.custom == Mask::Custom::tree;
  return batch.tables.cached[sequence] +
         (in_tree ? batch.mask.depths[row] : row - batch.tables.first_token[sequence]);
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
  for (const bool of_sinks : {true, false}) {
    for (std::int64_t sequence = 0; sequence < shape.sequences; ++sequence) {
      for (std::int64_t word = 0; word < ceil_div(shape.max_keys, kWordBits); ++word) {
        const std::uint32_t real =
            batch.traits.padded ? batch.mask.padding.row(sequence)[word] : ~std::uint32_t{0};
        const std::uint32_t sinks = bits_of_first(window.sink_tokens, word);
        *next++ = std::bit_cast<std::int32_t>(real & (of_sinks ? sinks : ~sinks));
      }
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
