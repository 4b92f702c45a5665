#pragma once

// Where other engines keep block scales and rows. Nothing is included, so that any code can use it.
namespace narrowgauge::swizzles {

/// Scales in tiles of `tile_rows` rows and 4 columns, row of tiles after row of tiles. Padding is
/// 0.
template <int tile_rows>
struct ScaleTiles {
  static constexpr int kRows = tile_rows;
  static constexpr int kColumns = 4;

  static constexpr long long padded_rows(long long rows) {
    return (rows + kRows - 1) / kRows * kRows;
  }

  static constexpr long long padded_columns(long long columns) {
    return (columns + kColumns - 1) / kColumns * kColumns;
  }

  static constexpr long long size(long long rows, long long columns) {
    return padded_rows(rows) * padded_columns(columns);
  }

  /// The position of the scale `[row, column]` of a matrix with `columns` scales in a row.
  static constexpr long long index(long long row, long long column, long long columns) {
    // Within a tile, rows that are 32 apart lie side by side.
    constexpr int kBand = kRows < 32 ? kRows : 32;
    const long long tile = row / kRows * (padded_columns(columns) / kColumns) + column / kColumns;
    const long long slot = row % kBand * (kRows / kBand) + row % kRows / kBand;
    return (tile * kRows + slot) * kColumns + column % kColumns;
  }
};

using Tiles128x4 = ScaleTiles<128>;
using Tiles8x4 = ScaleTiles<8>;

/// Where the row shuffle sends `row`, within its block of 32 or 16 rows.
constexpr long long shuffled_row(long long row, int block_rows) {
  const int ways = block_rows / 8;
  return row / block_rows * block_rows + 8 * (row % ways) + row % block_rows / ways;
}

}  // namespace narrowgauge::swizzles
