#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/matmul.h"

// The packed layout, the same for every row count and instruction set.
//
//   weight = panels of 32 output channels
//   panel  = groups along K, then the 32 channels' outer scales; one group unless scales vary along
//   K group  = a header of the 32 channels' scales and zero points, in their own types, then blocks
//   block  = 32 columns, or 16, as steps
//   step   = one cell from each of the 32 channels
//   cell   = one float, or the integer or e2m1 codes of consecutive columns that fill 32 bits. Of
//            eight nibbles, the first four columns are the low halves of the bytes
//
// What a scheme lacks takes no room. A vector lane is an output channel: products need no
// horizontal sums, and a panel is read front to back. Channels past N and columns past K hold the
// code zero.
namespace narrowgauge::cpu {

inline constexpr std::int64_t kPanelChannels = 32;
inline constexpr std::int64_t kBlockColumns = 32;
/// For groups that end within a whole block, and for e2m1, whose integer sums would outgrow one.
inline constexpr std::int64_t kShortBlockColumns = 16;

/// Integer codes are stored with these bits of a cell flipped. That adds half their range and makes
/// them unsigned, as x86's byte products want.
[[nodiscard]] constexpr std::uint32_t sign_bits(DType element) {
  switch (element) {
    case DType::i4:
      return 0x88888888;
    case DType::i8:
      return 0x80808080;
    default:
      return 0;
  }
}

/// Where the parts of a packed weight are, in bytes from its start.
struct Panels {
  explicit Panels(const WeightSpec& spec);

  [[nodiscard]] std::int64_t scales_at(std::int64_t panel, std::int64_t group) const {
    return panel * panel_bytes + group * (header_bytes + group_blocks * block_bytes);
  }

  [[nodiscard]] std::int64_t block_at(std::int64_t panel, std::int64_t block) const {
    return panel * panel_bytes + (block / group_blocks + 1) * header_bytes + block * block_bytes;
  }

  [[nodiscard]] std::int64_t outer_scales_at(std::int64_t panel) const {
    return (panel + 1) * panel_bytes - outer_scales_bytes;
  }

  /// The block after the last one of a group.
  [[nodiscard]] std::int64_t group_end(std::int64_t group) const {
    return std::min(blocks, (group + 1) * group_blocks);
  }

  std::int64_t count = 0;
  std::int64_t block_columns = kBlockColumns;
  /// In a panel.
  std::int64_t blocks = 0;
  std::int64_t groups = 1;
  /// In each group but the last, which may be short.
  std::int64_t group_blocks = 1;

  bool has_group_scales = false;
  DType scale_type = DType::f32;
  ZeroPoints zero_points = ZeroPoints::none;

  /// Of a group; 0 for an unquantized weight.
  std::int64_t scales_bytes = 0;
  std::int64_t header_bytes = 0;
  std::int64_t outer_scales_bytes = 0;
  std::int64_t block_bytes = 0;
  std::int64_t panel_bytes = 0;
};

[[nodiscard]] const WeightLayout& panel_layout();

}  // namespace narrowgauge::cpu
