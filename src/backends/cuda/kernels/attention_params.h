#pragma once

#include "attention_shapes.h"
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
  const i32* depths;
};

struct TilePlace {
  int sequence;
  /// Within the sequence.
  int row_tile;
  int head;
};

enum class LineUse : int { never, if_faster, always };

/// For a kernel that balances batches; see `attention_line.cuh`.
struct LineParams {
  /// If `always`, the grid may have any shape.
  LineUse use;
  /// That the GPU runs at once, for each line.
  int blocks;
  /// The most tiles that a sequence has on each line.
  int sequence_tiles;
};

/// The grid is (row tiles x key/value heads) x splits; `attention_tile.cuh` explains both.
struct AttentionParams {
  StridedRows queries;
  StridedRows output;
  PagedBatch batch;
  const float* key_scales;
  const float* value_scales;
  int value_size;
  int sequences;
  int row_tiles;
  /// The fewest keys that are worth a block of their own.
  int min_split_keys;
  LineParams line;
  ScoreParams score;
  MaskParams mask;
  float* log_sums;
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

}  // namespace narrowgauge::device
