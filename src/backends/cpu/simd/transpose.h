#pragma once

#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Copies a square of `kLanes` floats a side, with rows as columns. It begins at
/// `from[row][column]` and lands at `to[column][row]`.
template <class From, class To>
HWY_INLINE void transpose_square(const From& from, To& to, std::int64_t row, std::int64_t column) {
  std::array<Floats, kLanes> vectors;
  NARROWGAUGE_UNROLL
  for (std::int64_t i = 0; i < kLanes; ++i) {
    vectors[i] = load(&from[row + i][column]);
  }
  NARROWGAUGE_UNROLL
  for (std::int64_t width = 1; width < kLanes; width *= 2) {
    const std::array<Floats, kLanes> given = vectors;
    NARROWGAUGE_UNROLL
    for (std::int64_t i = 0; i < kLanes / 2; ++i) {
      vectors[i] = hn::ConcatEven(kF32, given[2 * i + 1], given[2 * i]);
      vectors[i + kLanes / 2] = hn::ConcatOdd(kF32, given[2 * i + 1], given[2 * i]);
    }
  }
  NARROWGAUGE_UNROLL
  for (std::int64_t i = 0; i < kLanes; ++i) {
    store(vectors[i], &to[column + i][row]);
  }
}

/// The same for a matrix whose sides are multiples of that.
template <class From, class To>
void transpose(const From& from, To& to, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; row += kLanes) {
    for (std::int64_t column = 0; column < columns; column += kLanes) {
      transpose_square(from, to, row, column);
    }
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
