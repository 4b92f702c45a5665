#pragma once

#include "paged_batch.h"
#include "strided_rows.h"

namespace narrowgauge::device {

/// See `Rotation`.
struct RotationParams {
  const float* frequencies;
  int pairs;
  float amplitude;
  int original_length;
  float growth;
};

struct HeadNormParams {
  const float* query_weights;
  const float* key_weights;
  float epsilon;
};

/// The grid is tokens x runs of `kThreads` threads. A thread has two channels of `kThreadHeads`
/// heads, and a team of neighbouring threads has all of their channels.
struct CacheAppendParams {
  static constexpr int kThreads = 256;
  static constexpr int kThreadHeads = 4;

  StridedRows qkv;
  PagedBatch batch;
  const i32* sequence_of;
  const i32* positions;
  const i32* lengths;
  RotationParams rotation;
  HeadNormParams norm;
  int query_heads;
  /// With a norm, a team is whole warps of one block.
  int team_threads;
};

}  // namespace narrowgauge::device
