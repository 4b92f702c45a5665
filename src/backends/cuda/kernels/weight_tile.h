#pragma once

#include "tensor_map.h"

// The one packed layout, shared by the packer on the host and every matmul kernel.
//
// A weight is cut into panels of 64 channels and blocks along K. It is stored as tiles in the order
// [panel][block], followed by one fp32 scale per channel. A tile is the codes of four strips of 16
// channels, then each strip's group scales and zero points. Padding is zero. So a tile is one bulk
// copy for `wgmma`, and a strip is a few whole-warp loads for `mma.sync`.
//
// Channels 2g and 2g + 1 of a strip are its tensor-core rows g and g + 8, which one thread holds:
// it stores neighbouring outputs together, and gates one by the other without an exchange.
namespace narrowgauge::device {

constexpr int kStripChannels = 16;
constexpr int kPanelStrips = 4;
constexpr int kPanelChannels = kPanelStrips * kStripChannels;

/// How a strip's codes lie. All but `lines` are decoded in registers, and lie as [piece][lane][4
/// words], a lane's words holding the registers of its A fragments in order.
enum class CodeOrder : u8 {
  /// Swizzled lines, which the tensor cores take as they are.
  lines,
  /// For 16-bit operands. A register's two codes lie 16 bits apart, so one mask picks out both.
  pairs,
  /// For e4m3 operands, which can be decoded by way of f16: a register is two such pairs. Codes of
  /// 4 bits lie as `quads` do, because that is quicker for those that skip the f16.
  double_pairs,
  /// For i8 operands. A register's four codes lie 8 bits apart.
  quads,
};

struct WeightTile {
  int code_bits = 16;
  CodeOrder order = CodeOrder::lines;
  /// Columns per stored scale or zero point, a divisor of the block; 0 if there are none.
  int group_columns = 0;
  int scale_bytes = 0;
  int zero_bytes = 0;

  [[nodiscard]] constexpr bool is_decoded() const { return order != CodeOrder::lines; }

  [[nodiscard]] constexpr bool has_quads() const {
    return order == CodeOrder::quads || (order == CodeOrder::double_pairs && code_bits == 4);
  }

  /// A block's activations are whole lines.
  [[nodiscard]] constexpr int columns() const {
    if (order == CodeOrder::lines) {
      return kLineBytes * 8 / code_bits;
    }
    return order == CodeOrder::pairs && code_bits == 8 ? 64 : 128;
  }

  [[nodiscard]] constexpr int groups() const {
    return group_columns == 0 ? 0 : columns() / group_columns;
  }

  /// Of one strip: its codes, and its scales followed by its zero points.
  [[nodiscard]] constexpr int code_bytes() const {
    return kStripChannels * columns() * code_bits / 8;
  }
  [[nodiscard]] constexpr int side_bytes() const {
    return kStripChannels * groups() * (scale_bytes + zero_bytes);
  }

  [[nodiscard]] constexpr int side_offset(int strip) const {
    return kPanelStrips * code_bytes() + strip * side_bytes();
  }
  [[nodiscard]] constexpr int bytes() const { return side_offset(kPanelStrips); }

  /// Between tiles in shared memory, where swizzled lines must be aligned to eight lines.
  [[nodiscard]] constexpr int shared_bytes() const {
    return is_decoded() ? bytes() : (bytes() + 1023) / 1024 * 1024;
  }

  [[nodiscard]] constexpr int scale_offset(int channel, int group) const {
    return side_offset(channel / kStripChannels) + side_index(channel, group) * scale_bytes;
  }
  [[nodiscard]] constexpr int zero_offset(int channel, int group) const {
    return side_offset(channel / kStripChannels) + kStripChannels * groups() * scale_bytes +
           side_index(channel, group) * zero_bytes;
  }

  /// Where a code starts, in bits from the start of the tile.
  [[nodiscard]] constexpr int code_offset(int channel, int column) const {
    const int strip = channel / kStripChannels;
    const int row = channel % kStripChannels / 2 + channel % 2 * 8;
    const int in_strip = is_decoded() ? fragment_offset(row, column) : line_offset(row, column);
    return strip * code_bytes() * 8 + in_strip;
  }

 private:
  /// [pair of channels][group][channel], so that a thread loads all of its own at once.
  [[nodiscard]] constexpr int side_index(int channel, int group) const {
    return (channel % kStripChannels / 2 * groups() + group) * 2 + channel % 2;
  }

  /// The 16-byte pieces of line r are permuted by an exclusive or with r % 8.
  [[nodiscard]] constexpr int line_offset(int row, int column) const {
    return row * kLineBytes * 8 + ((column * code_bits) ^ (row % 8 * 128));
  }

  [[nodiscard]] constexpr int fragment_offset(int row, int column) const {
    const int register_codes = order == CodeOrder::pairs ? 2 : 4;
    const int lane = row % 8 * 4 + column / register_codes % 4;
    const int fragment_register = column / register_codes / 4 * 2 + row / 8;
    const int code = fragment_register * register_codes + column % register_codes;

    // A set is the codes that one mask picks out of a word.
    const int set_codes = has_quads() ? 4 : 2;
    const int word_codes = 32 / code_bits;
    const int word = code / word_codes;
    const int in_word =
        code % set_codes * (32 / set_codes) + code % word_codes / set_codes * code_bits;
    return ((word / 4 * 32 + lane) * 4 + word % 4) * 32 + in_word;
  }
};

}  // namespace narrowgauge::device
