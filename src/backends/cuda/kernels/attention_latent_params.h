#pragma once

#include "attention_merge_params.h"

namespace narrowgauge::device {

struct LatentAttentionParams {
  /// As `PagedBatch::row` sees them. Codes need no map.
  TensorMap keys;
  AttentionParams attention;
  /// One for each block.
  SplitTile* split_tiles;
};

/// How a block of `LatentAttention` divides its shared memory.
struct LatentAttentionShape {
  static constexpr int kRows = 64;
  static constexpr int kKeys = 64;
  static constexpr int kLineChannels = kLineBytes / 2;
  /// A step's weights in 16 bits, and four copies of a factor for each row.
  static constexpr int kHandOverBytes = kRows * kKeys * 2 + 4 * kRows * 4;

  int head_size;
  int value_size;

  [[nodiscard]] constexpr int lines() const { return lines_of(head_size); }
  /// That the values' lines have room for, and that the larger half of those lines has.
  [[nodiscard]] constexpr int channels() const { return lines_of(value_size) * kLineChannels; }
  [[nodiscard]] constexpr int group_channels() const {
    return (lines_of(value_size) + 1) / 2 * kLineChannels;
  }

  /// As many as fit beside the queries, which take as much room as one.
  [[nodiscard]] constexpr int stages() const { return lines() > 6 ? 2 : lines() > 5 ? 3 : 4; }
  [[nodiscard]] constexpr int stage_bytes() const { return kKeys * lines() * kLineBytes; }

  [[nodiscard]] constexpr int keys_offset() const { return kRows * lines() * kLineBytes; }
  [[nodiscard]] constexpr int hand_over_offset() const {
    return keys_offset() + stages() * stage_bytes();
  }
  [[nodiscard]] constexpr int scales_offset() const { return hand_over_offset() + kHandOverBytes; }
  [[nodiscard]] constexpr int key_barriers_offset() const {
    return scales_offset() + stages() * kKeys * 4;
  }
  [[nodiscard]] constexpr int hand_over_barriers_offset() const {
    return key_barriers_offset() + stages() * kStageBarrierBytes;
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return hand_over_barriers_offset() + kStageBarrierBytes;
  }

 private:
  static constexpr int kStageBarrierBytes = 2 * 8;

  static constexpr int lines_of(int size) { return (size + kLineChannels - 1) / kLineChannels; }
};

}  // namespace narrowgauge::device
