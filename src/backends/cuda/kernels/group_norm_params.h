#pragma once

#include "strided_rows.h"

namespace narrowgauge::device {

/// The grid is sequences x groups, along x.
struct GroupNormParams {
  const i32* first_token;
  StridedRows input;
  const float* weight;
  const float* bias;
  StridedRows output;
  int groups;
  int group_columns;
  float epsilon;
};

}  // namespace narrowgauge::device
