#pragma once

#include <cstdint>

#include "layers/projection.h"

namespace narrowgauge {

/// The rows that pass from layer to layer, in device memory. `values.is_aligned()` holds.
struct Activations {
  Matrix values;
  std::int64_t rows = 0;
  DType dtype = DType::f32;
};

/// A projection's call that takes every row and keeps its type.
[[nodiscard]] inline CallShape dense_call(std::int64_t rows, DType dtype) {
  return {.rows = {.count = rows}, .input = dtype, .output = dtype};
}

/// The distance between rows of scratch, padded so that `Matrix::is_aligned` holds at any width.
[[nodiscard]] inline std::int64_t aligned_row_bytes(DType dtype, std::int64_t columns) {
  return round_up(bytes_of(dtype, columns), 16);
}

}  // namespace narrowgauge
