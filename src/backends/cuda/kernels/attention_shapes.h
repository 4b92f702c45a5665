#pragma once

#include "tensor_map.h"

// How the blocks of each attention kernel divide their work and their shared memory.
namespace narrowgauge::device {

/// The floats in a row of a partial result: the channels, the softmax's two numbers, and padding
/// that spreads the rows over the banks of shared memory.
constexpr int partial_row_floats(int channels) {
  return channels + 8;
}

/// A cache of 16-bit numbers or 8-bit codes; see `CacheFormat`.
struct CacheShape {
  int head_size;
  int value_size;
  bool coded;
  bool token_scales;
  bool latent;

  [[nodiscard]] constexpr int element_bytes() const { return coded ? 1 : 2; }

  /// The keys' scales, then the values'.
  [[nodiscard]] constexpr int scale_bytes(int keys) const {
    return token_scales ? 2 * keys * 4 : 0;
  }
};

/// For the kernel on `mma.sync`.
struct FlashShape {
  static constexpr int kWarps = 4;

  CacheShape cache;
  /// So many warps divide each step's keys, and so many the values' channels. The rest of the
  /// division is by rows.
  int key_warps;
  int value_warps;
  /// Of a warp: a multiple of 16.
  int warp_rows;
  /// Of a block's step: at most 64, and 16 or more for each of the key warps.
  int keys;
  int stages;

  [[nodiscard]] constexpr int rows() const { return kWarps / key_warps / value_warps * warp_rows; }

  /// Rows are an odd number of 16-byte pieces, so that eight of them never meet in a bank.
  [[nodiscard]] constexpr int query_row_bytes() const { return (2 * cache.head_size) | 16; }
  [[nodiscard]] constexpr int key_row_bytes() const {
    return (cache.element_bytes() * cache.head_size) | 16;
  }
  [[nodiscard]] constexpr int value_row_bytes() const {
    return cache.latent ? key_row_bytes() : (cache.element_bytes() * cache.value_size) | 16;
  }

  /// A stage holds keys, values and scales.
  [[nodiscard]] constexpr int values_offset() const {
    return cache.latent ? 0 : keys * key_row_bytes();
  }
  [[nodiscard]] constexpr int scales_offset() const {
    return values_offset() + keys * value_row_bytes();
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return scales_offset() + cache.scale_bytes(keys);
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    const int operands = rows() * query_row_bytes() + stages * stage_bytes();
    const int results = key_warps * rows() * partial_row_floats(cache.value_size) * 4;
    return operands > results ? operands : results;
  }
};

/// For Hopper's kernel, whose operands are swizzled lines of 16-bit numbers, or of e4m3.
struct WgmmaAttentionShape {
  static constexpr int kRows = 128;
  static constexpr int kStages = 2;
  static constexpr int kLineChannels = kLineBytes / 2;
  static constexpr int kRingBarrierBytes = kStages * 2 * 8;
  static constexpr int kQueueBytes = 32;
  /// A step's scales are in use after its keys have been released, and arrive before them.
  static constexpr int kScaleStages = 2 * kStages;

  CacheShape cache;
  /// Of a step: 64 or 128.
  int keys;
  int query_stages;
  /// Whether the products are in e4m3. A key is then one line, as is a channel of a step's values.
  bool fp8 = false;

  [[nodiscard]] constexpr int query_lines() const { return lines_of(cache.head_size); }
  [[nodiscard]] constexpr int key_lines() const { return fp8 ? 1 : query_lines(); }
  [[nodiscard]] constexpr int value_lines() const { return lines_of(cache.value_size); }
  /// That the values' lines have room for.
  [[nodiscard]] constexpr int channels() const { return value_lines() * kLineChannels; }

  [[nodiscard]] constexpr int keys_offset() const {
    return query_stages * kRows * query_lines() * kLineBytes;
  }
  [[nodiscard]] constexpr int values_offset() const {
    return keys_offset() + kStages * keys * key_lines() * kLineBytes;
  }
  /// One step's codes wait here to be widened, or a ring of values to be transposed.
  [[nodiscard]] constexpr int key_codes_offset() const {
    return values_offset() + kStages * (fp8 ? channels() : keys * value_lines()) * kLineBytes;
  }
  [[nodiscard]] constexpr int value_codes_offset() const {
    return key_codes_offset() + (fp8 ? 0 : code_bytes(key_lines()));
  }
  [[nodiscard]] constexpr int scales_offset() const {
    return value_codes_offset() + (fp8 ? kStages * keys * kLineBytes : code_bytes(value_lines()));
  }
  [[nodiscard]] constexpr int barriers_offset() const {
    return scales_offset() + kScaleStages * cache.scale_bytes(keys);
  }
  [[nodiscard]] constexpr int queue_offset() const {
    return barriers_offset() + (fp8 ? 4 : 3) * kRingBarrierBytes;
  }
  [[nodiscard]] constexpr int shared_bytes() const { return queue_offset() + kQueueBytes; }

 private:
  static constexpr int lines_of(int size) { return (size + kLineChannels - 1) / kLineChannels; }

  [[nodiscard]] constexpr int code_bytes(int lines) const {
    return cache.coded ? keys * lines * kLineChannels : 0;
  }
};

/// For the kernel without tensor cores, which holds queries, keys and values as floats.
struct FmaAttentionShape {
  static constexpr int kKeys = 32;

  /// The sizes of a key and of a value, rounded up to multiples of 32.
  int channels;
  int value_channels;
  bool latent;

  [[nodiscard]] constexpr int rows() const { return channels <= 256 ? 32 : 8; }

  /// An odd number of 16-byte pieces.
  [[nodiscard]] constexpr int row_floats() const { return channels + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return (rows() + (latent ? 1 : 2) * kKeys) * row_floats() * 4;
  }
};

}  // namespace narrowgauge::device
