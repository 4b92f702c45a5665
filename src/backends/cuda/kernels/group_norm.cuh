#pragma once

#include "group_norm_params.h"
#include "row_norm.cuh"

namespace narrowgauge::device {

/// One group of one sequence, seen as a row whose values a block takes in turn.
template <class T, int kThreads>
class GroupValues {
 public:
  static constexpr int kTeamWarps = kThreads / kWarpSize;
  static constexpr int kChunk = 1;
  using Chunk = Vector<float, kChunk>;

  __device__ GroupValues(const GroupNormParams& params, int sequence, int group)
      : params_(params),
        first_row_(params.first_token[sequence]),
        first_column_(group * params.group_columns),
        count_((params.first_token[sequence + 1] - first_row_) * params.group_columns) {}

  __device__ int count() const { return count_; }
  __device__ int column(int index) const { return first_column_ + index % params_.group_columns; }

  __device__ T& element(const StridedRows& rows, int index) const {
    return rows.row<T>(first_row_ + index / params_.group_columns)[column(index)];
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 4
    for (int index = threadIdx.x; index < count_; index += kThreads) {
      visit(index, Chunk{to_float(element(params_.input, index))});
    }
  }

 private:
  const GroupNormParams& params_;
  int first_row_;
  int first_column_;
  int count_;
};

template <class Config>
struct NormaliseGroups {
  using Params = GroupNormParams;
  using T = typename Config::T;
  static constexpr int kThreads = 1024;
  static constexpr int kBlocksPerSm = 1;
  using Group = GroupValues<T, kThreads>;

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const Group group(params, blockIdx.x / params.groups, blockIdx.x % params.groups);
    const RowStatistics<LayerNorm> statistics(group, group.count(), params.epsilon);
    group.for_each([&](int index, typename Group::Chunk chunk) {
      const int column = group.column(index);
      const float standard = statistics.standardize(chunk[0]);
      group.element(params.output, index) =
          from_float<T>(standard * params.weight[column] + params.bias[column]);
    });
  }
};

}  // namespace narrowgauge::device
