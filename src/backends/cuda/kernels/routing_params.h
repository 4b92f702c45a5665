#pragma once

#include "strided_rows.h"

// What the host passes to the kernels of ops/routing.h.
namespace narrowgauge::device {

struct RouterParams {
  StridedRows logits;
  const float* selection_bias;
  float* weights;
  i32 groups;
  i32 group_size;
  i32 kept_groups;
  /// Whether a group is ranked by the sum of its two best, and not by its best.
  bool adds_second;
  /// Whether experts are ranked by their scores, and not by their logits.
  bool ranks_scores;
  bool renormalize;
  float factor;
  float mixer_epsilon;
};

struct RouteParams {
  static constexpr int kMaxBlocks = 256;

  RouterParams router;
  i32* ids;
  i32* slot_rows;
  i32* offsets;
  i32* row_tokens;
  i32* row_experts;
  i32 tokens;
  i32 experts;
  i32 slots;
  /// The warps of so many blocks take `warp_tokens` neighbouring tokens each.
  i32 blocks;
  i32 warp_tokens;
  /// With several blocks. `[experts, blocks]`: an expert's slots in a block, and later in all the
  /// blocks before it.
  i32* block_counts;
  /// `[experts]`: an expert's slots in all the blocks.
  i32* totals;
};

/// The grid has a thread for each expert.
struct NarrowRoutesParams {
  static constexpr int kThreads = 64;

  const i32* offsets;
  const i32* row_tokens;
  i32* starts;
  i32* ends;
  i32 experts;
  i32 first_token;
  i32 end_token;
};

/// The grid is tokens x runs of `kThreads` chunks of an input row.
struct CombineParams {
  static constexpr int kThreads = 128;
  static constexpr int kChunkBytes = 16;

  StridedRows rows;
  const i32* slot_rows;
  const float* weights;
  StridedRows shared;
  StridedRows shared_logits;
  StridedRows residual;
  StridedRows output;
  i32 slots;
  i32 columns;
};

}  // namespace narrowgauge::device
