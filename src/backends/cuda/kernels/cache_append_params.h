#pragma once

#include "paged_batch.h"
#include "strided_rows.h"

namespace narrowgauge::device {

/// See `Rotation`.
struct RotationParams {
  const float* frequencies;
  const i32* pair_axes;
  /// `[axes, tokens]`
  const i32* positions;
  const i32* lengths;
  int tokens;
  int first_channel;
  int pairs;
  int distance;
  float amplitude;
  int original_length;
  float growth;
};

/// The queries, the keys or the values. A part that is left alone has no heads.
struct PartParams {
  StridedRows source;
  /// A row for each token if these are queries, and else for each `PagedBatch::slot`.
  StridedRows destination;
  /// From one head to the next in the destination, in elements.
  i64 head_stride;
  /// See `HeadNormTables`.
  const float* weight;
  const float* bias;
  /// See `CachePages`.
  float* scales = nullptr;
  int heads;
  int size;
  int first_team = 0;
};

/// A thread has two channels of `kThreadHeads` heads of one part, and a team of neighbouring
/// threads has all of their channels. A token's teams are cut into runs of a block's threads, and
/// the grid is tokens x runs.
struct CacheAppendParams {
  static constexpr int kThreadHeads = 4;
  enum Part : u8 { kQueries, kKeys, kValues };

  PartParams parts[3];
  PagedBatch batch;
  const i32* sequence_of;
  RotationParams rotation;
  float epsilon;
  float clip;
  /// A team that must combine its channels is whole warps of one block.
  int team_threads;
  int runs;
};

}  // namespace narrowgauge::device
