#pragma once

#include "strided_rows.h"

namespace narrowgauge::device {

/// The grid is tokens x runs of `kBlockColumns` columns.
struct EmbeddingParams {
  static constexpr int kBlockColumns = 1024;

  const i32* tokens;
  StridedRows token_table;
  const i32* positions;
  StridedRows position_table;
  StridedRows output;
  i64 columns;
  float scale;
};

}  // namespace narrowgauge::device
