#pragma once

#include "integers.h"

// The one packed layout, shared by the packer on the host and every matmul kernel.
//
// A weight is cut into panels of 64 channels and blocks along K. It is stored as tiles in the order
// [panel][block], followed by one fp32 scale per channel. A tile is four strips of 16 channels,
// then its group scales as [group][channel]. Padding is zero. So a tile is one bulk copy for
// `wgmma`, and a strip is a few whole-warp loads for `mma.sync`.
//
// Channels 2g and 2g + 1 of a strip are its tensor-core rows g and g + 8, which one thread holds:
// it stores neighbouring outputs together, and gates one by the other without an exchange.
namespace narrowgauge::device {

constexpr int kStripChannels = 16;
constexpr int kPanelStrips = 4;
constexpr int kPanelChannels = kPanelStrips * kStripChannels;

/// The span of the tensor cores' shared-memory swizzle.
constexpr int kLineBytes = 128;

struct WeightTile {
  int code_bits = 16;
  /// Decoded codes become 16-bit floats in registers, and are stored in the order of `mma`'s A
  /// fragments. Others go to the tensor cores as they are, and are stored as swizzled lines.
  bool decoded = false;
  /// Columns per stored scale, a divisor of the block; 0 if there are only channel scales.
  int group_columns = 0;
  int scale_bytes = 0;

  [[nodiscard]] constexpr int strip_bytes() const { return decoded ? 1024 : 2048; }
  [[nodiscard]] constexpr int columns() const {
    return strip_bytes() * 8 / kStripChannels / code_bits;
  }
  [[nodiscard]] constexpr int groups() const {
    return group_columns == 0 ? 0 : columns() / group_columns;
  }
  [[nodiscard]] constexpr int scale_offset(int channel, int group) const {
    return kPanelStrips * strip_bytes() + (group * kPanelChannels + channel) * scale_bytes;
  }
  [[nodiscard]] constexpr int bytes() const { return scale_offset(0, groups()); }

  /// Where a code starts, in bits from the start of the tile.
  [[nodiscard]] constexpr int code_offset(int channel, int column) const {
    const int strip = channel / kStripChannels;
    const int row = channel % kStripChannels / 2 + channel % 2 * 8;
    const int in_strip = decoded ? fragment_offset(row, column) : line_offset(row, column);
    return strip * strip_bytes() * 8 + in_strip;
  }

 private:
  /// The 16-byte pieces of line r are permuted by an exclusive or with r % 8.
  [[nodiscard]] constexpr int line_offset(int row, int column) const {
    return row * kLineBytes * 8 + ((column * code_bits) ^ (row % 8 * 128));
  }

  /// A strip is [half][lane][4 words]. A lane's words hold its fragment registers in order. The two
  /// codes of a register lie 16 bits apart, so that one mask picks out both.
  [[nodiscard]] constexpr int fragment_offset(int row, int column) const {
    const int lane = row % 8 * 4 + column % 8 / 2;
    const int pair = column / 8 * 2 + row / 8;
    const int pairs_per_word = 16 / code_bits;
    const int word = pair / pairs_per_word;
    const int word_in_strip = (word / 4 * 32 + lane) * 4 + word % 4;
    return word_in_strip * 32 + column % 2 * 16 + pair % pairs_per_word * code_bits;
  }
};

}  // namespace narrowgauge::device
