#pragma once

#include "strided_rows.h"

namespace narrowgauge::device {

/// The grid is rows x splits; `SampleTop` takes no splits.
struct SamplingParams {
  static constexpr int kThreads = 1024;

  StridedRows logits;
  i32* tokens;
  int vocabulary;
  float temperature;
  /// 0, or less than the vocabulary.
  int top_k;
  float top_p;
  u64 seed;
  u64 draw;
  /// One for each block.
  u64* bids;
  u32* counters;
};

}  // namespace narrowgauge::device
