#pragma once

#include "strided_rows.h"

namespace narrowgauge::device {

/// The grid is runs of `kBlockColumns` columns.
struct MeasureColumnsParams {
  static constexpr int kBlockColumns = 32;

  StridedRows input;
  float* magnitudes;
  float* squares;
  float* least;
  float* greatest;
  i64 rows;
  int columns;
};

/// The grid is square tiles of the sums: columns along x, and rows along y.
struct AddProductsParams {
  static constexpr int kTile = 128;

  StridedRows left;
  StridedRows right;
  StridedRows sums;
  i64 depth;
  int rows;
  int columns;
  float sign;
  bool upper;
};

/// The grid is rows.
struct GatherSymmetricParams {
  StridedRows upper;
  const i32* order;
  const float* factors;
  StridedRows output;
  int size;
  int width;
  float damping;
};

/// The grid is runs of `kBlockColumns` columns right of the diagonal block, and at least one.
struct FactorRowsParams {
  static constexpr int kBlockColumns = 128;

  StridedRows matrix;
  float* pivots;
  int rows;
  int size;
};

}  // namespace narrowgauge::device
