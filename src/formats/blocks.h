#pragma once

#include <cstdint>
#include <optional>

#include "narrowgauge/scheme.h"

// Small questions about the blocks of a format.
namespace narrowgauge {

constexpr Block kPerRow = {};
constexpr Block kPerTensor = {.rows = Block::kWhole, .columns = Block::kWhole};

[[nodiscard]] constexpr bool is_per_row_or_tensor(const Block& block) {
  return block == kPerRow || block == kPerTensor;
}

/// Which block holds an index, along an axis where blocks have this extent.
[[nodiscard]] constexpr std::int64_t block_index(std::int64_t index, std::int64_t extent) {
  return extent == Block::kWhole ? 0 : index / extent;
}

[[nodiscard]] constexpr std::optional<DType> zero_type_of(const Quantization& format) {
  if (format.zero_points == ZeroPoints::none) {
    return std::nullopt;
  }
  return format.zero_points == ZeroPoints::integer ? DType::i8 : format.scale_type;
}

}  // namespace narrowgauge
