#pragma once

#include "paged_batch.h"
#include "strided_rows.h"
#include "tensor_map.h"

namespace narrowgauge::device {

struct ScoreParams {
  /// The scale of the scores, or their cap if they have one, times log2(e).
  float exponent_scale;
  /// The scale over the cap.
  float cap_scale;
  /// One over that scale or cap, which a bias must not be multiplied by.
  float bias_scale;
  /// One over the base-2 logarithm of logn's length.
  float logn_scale;
  const float* bias;
  const float* sinks;
  int reach;
};

/// See `BitRows`.
struct BitRowsParams {
  const u32* data;
  int row_words;
};

struct MaskParams {
  /// Without the sink tokens.
  int window;
  int sink_tokens;
  int local_blocks;
  int head_step;
  const i32* prefix_lengths;
  BitRowsParams padding;
  BitRowsParams custom;
};

/// The grid is (row tiles x key/value heads) x splits; `attention_tile.cuh` explains both.
struct AttentionParams {
  StridedRows queries;
  StridedRows output;
  PagedBatch batch;
  int sequences;
  /// Query heads per key/value head.
  int group;
  int row_tiles;
  /// The fewest keys that are worth a block of their own.
  int min_split_keys;
  ScoreParams score;
  MaskParams mask;
  float* partials;
  u32* counters;
};

/// Unless keys are split, the grid may have fewer blocks than there are tiles.
struct WgmmaAttentionParams {
  /// Both as `PagedBatch::row` sees them.
  TensorMap keys;
  TensorMap values;
  AttentionParams attention;
};

/// The floats in a row of a partial result: the channels, the softmax's two numbers, and padding
/// that spreads the rows over the banks of shared memory.
constexpr int partial_row_floats(int channels) {
  return channels + 8;
}

/// How a block of the tensor-core kernel divides its work and its shared memory.
struct FlashShape {
  static constexpr int kWarps = 4;

  int head_size;
  /// The warps either share the rows and divide each step's keys (4), or the reverse (1).
  int key_warps;
  /// Of a warp: a multiple of 16.
  int warp_rows;
  /// Of a block's step: at most 64, and 16 or more for each of the key warps.
  int keys;
  int stages;

  [[nodiscard]] constexpr int rows() const { return kWarps / key_warps * warp_rows; }

  /// An odd number of 16-byte pieces, so that eight rows never meet in a bank.
  [[nodiscard]] constexpr int row_bytes() const { return 2 * head_size + 16; }

  [[nodiscard]] constexpr int shared_bytes() const {
    const int operands = (rows() + stages * 2 * keys) * row_bytes();
    const int results = key_warps * rows() * partial_row_floats(head_size) * 4;
    return operands > results ? operands : results;
  }
};

/// The same for Hopper's kernel, whose operands are swizzled lines.
struct WgmmaAttentionShape {
  static constexpr int kRows = 128;
  static constexpr int kStages = 2;
  static constexpr int kRingBarrierBytes = kStages * 2 * 8;

  int head_size;
  int page_tokens;
  /// Whether the variant's hooks need many registers of their own.
  bool busy_hooks;

  /// Of a head, and the channels that they have room for.
  [[nodiscard]] constexpr int lines() const {
    return (2 * head_size + kLineBytes - 1) / kLineBytes;
  }
  [[nodiscard]] constexpr int channels() const { return lines() * kLineBytes / 2; }

  /// Of a step: as many as registers and shared memory hold.
  [[nodiscard]] constexpr int keys() const { return lines() <= 2 && !busy_hooks ? 128 : 64; }
  /// Of one copy.
  [[nodiscard]] constexpr int box_keys() const {
    return page_tokens < keys() ? page_tokens : keys();
  }

  [[nodiscard]] constexpr int query_bytes() const { return kRows * lines() * kLineBytes; }
  [[nodiscard]] constexpr int stage_bytes() const { return keys() * lines() * kLineBytes; }
  [[nodiscard]] constexpr int query_stages() const { return lines() <= 3 ? 2 : 1; }

  [[nodiscard]] constexpr int keys_offset() const { return query_stages() * query_bytes(); }
  [[nodiscard]] constexpr int values_offset() const {
    return keys_offset() + kStages * stage_bytes();
  }
  [[nodiscard]] constexpr int barriers_offset() const {
    return values_offset() + kStages * stage_bytes();
  }
  [[nodiscard]] constexpr int shared_bytes() const {
    return barriers_offset() + 3 * kRingBarrierBytes;
  }
};

/// The same for the kernel without tensor cores, which holds queries, keys and values as floats.
struct FmaAttentionShape {
  static constexpr int kRows = 32;
  static constexpr int kKeys = 32;

  /// The head size, rounded up to a multiple of 32.
  int channels;

  /// An odd number of 16-byte pieces.
  [[nodiscard]] constexpr int row_floats() const { return channels + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return (kRows + 2 * kKeys) * row_floats() * 4;
  }
};

}  // namespace narrowgauge::device
