#include "layers/vision_rows.h"

#include <algorithm>

namespace narrowgauge {
namespace {

bool has_vision(const AttentionBatch::Sequence& sequence) {
  return std::ranges::any_of(sequence.vision, [](std::uint8_t flag) { return flag != 0; });
}

}  // namespace

std::optional<VisionRows> VisionRows::of(BatchSequences sequences,
                                         const AttentionBatchOptions& options) {
  if (std::ranges::none_of(sequences, has_vision)) {
    return std::nullopt;
  }
  VisionRows rows;
  for (const AttentionBatch::Sequence& sequence : sequences) {
    for (std::int64_t row = 0; row < options.padded_tokens.value_or(sequence.tokens); ++row) {
      const bool is_vision = row < std::ssize(sequence.vision) && sequence.vision[row] != 0;
      rows.before_.push_back(rows.before_.back() + (is_vision ? 1 : 0));
    }
  }
  return rows;
}

void VisionRows::write(std::span<std::int32_t> words) const {
  const std::int64_t first_vision_place = rows() - count(0, rows());
  for (std::int32_t row = 0; row < rows(); ++row) {
    const bool is_vision = count(row, row + 1) == 1;
    const std::int64_t place = is_vision ? first_vision_place + count(0, row) : row - count(0, row);
    words[place] = row;
    words[rows() + row] = static_cast<std::int32_t>(place);
  }
}

}  // namespace narrowgauge
