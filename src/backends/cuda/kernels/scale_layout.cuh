#pragma once

#include "prologue_params.h"
#include "swizzles.h"

namespace narrowgauge::device {

__device__ inline i64 thread_in_grid() {
  return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
}

/// Shares out `visit(i)`, for each `i` below `count`, between all the threads of the launch.
template <class Visit>
__device__ inline void for_each_in_grid(i64 count, Visit visit) {
#pragma unroll 1
  for (i64 i = thread_in_grid(); i < count; i += static_cast<i64>(gridDim.x) * blockDim.x) {
    visit(i);
  }
}

/// Scales in swizzled tiles of `kTileRows` rows, or row-major if that is 0.
template <int kTileRows>
struct ScaleLayout {
  using Tiles = swizzles::ScaleTiles<kTileRows>;

  /// Is `index(row, 0) + index(0, column)`.
  static __device__ i64 index(const ScaleMatrix& scales, i64 row, i64 column) {
    if constexpr (kTileRows == 0) {
      return row * scales.columns + column;
    } else {
      return Tiles::index(row, column, scales.columns);
    }
  }

  /// All the threads of the launch take part.
  static __device__ void clear_padding(const ScaleMatrix& scales) {
    if constexpr (kTileRows != 0) {
      const i64 columns = Tiles::padded_columns(scales.columns);
      const auto clear_to_tile_end = [&](i64 row, i64 column) {
        u8* scale = static_cast<u8*>(scales.data) + index(scales, row, column);
        for (int i = column % Tiles::kColumns; i < Tiles::kColumns; ++i) {
          *scale++ = 0;
        }
      };
      for_each_in_grid(columns == scales.columns ? 0 : scales.rows,
                       [&](i64 row) { clear_to_tile_end(row, scales.columns); });
      const i64 tiles = columns / Tiles::kColumns;
      for_each_in_grid((Tiles::padded_rows(scales.rows) - scales.rows) * tiles, [&](i64 i) {
        clear_to_tile_end(scales.rows + i / tiles, i % tiles * Tiles::kColumns);
      });
    }
  }
};

}  // namespace narrowgauge::device
