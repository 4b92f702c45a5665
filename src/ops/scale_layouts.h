#pragma once

#include <cstdint>

#include "formats/swizzles.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge {

/// A matrix of scales, and where each lies in memory.
struct ScaleMatrix {
  ScaleLayout layout = ScaleLayout::row_major;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  /// With the padding.
  [[nodiscard]] std::int64_t size() const {
    if (layout == ScaleLayout::row_major) {
      return rows * columns;
    }
    return layout == ScaleLayout::swizzled_128x4 ? swizzles::Tiles128x4::size(rows, columns)
                                                 : swizzles::Tiles8x4::size(rows, columns);
  }

  [[nodiscard]] std::int64_t index(std::int64_t row, std::int64_t column) const {
    if (layout == ScaleLayout::row_major) {
      return row * columns + column;
    }
    return layout == ScaleLayout::swizzled_128x4 ? swizzles::Tiles128x4::index(row, column, columns)
                                                 : swizzles::Tiles8x4::index(row, column, columns);
  }
};

}  // namespace narrowgauge
