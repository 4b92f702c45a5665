#pragma once

#include "strided_rows.h"

namespace narrowgauge::device {

/// A transposed weight, its `WeightGrid` and its `CodeSet`. A thread takes one channel.
struct GriddedWeight {
  static constexpr int kBlockChannels = 64;

  StridedRows weights;
  StridedRows steps;
  StridedRows offsets;
  int channels;
  int group_size;
  float lowest;
  float highest;
  float flat;
  float carrier;
};

/// The grid is runs of inputs along x, and of channels along y.
struct ScoreRoundingParams {
  GriddedWeight weight;
  const float* metric;
  StridedRows scores;
  int inputs;
  int span;
};

/// The grid is runs of channels.
struct RoundInputsParams {
  GriddedWeight weight;
  const i32* inputs;
  StridedRows feedback;
  StridedRows errors;
  int count;
};

}  // namespace narrowgauge::device
