#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "layers/activations.h"

namespace narrowgauge {

/// Lays out an area of scratch before there is one, so that a call and its preparation agree.
class ScratchPlan {
 public:
  /// A part that was never added is empty.
  struct Part {
    std::int64_t offset = 0;
    std::int64_t row_bytes = 0;

    [[nodiscard]] Matrix in(std::byte* scratch) const { return {scratch + offset, row_bytes}; }
  };

  /// Every part starts on a multiple of 256 bytes.
  [[nodiscard]] Part add(std::int64_t rows, std::int64_t row_bytes) {
    return {.offset = std::exchange(bytes_, bytes_ + round_up(rows * row_bytes, 256)),
            .row_bytes = row_bytes};
  }

  /// Rows for which `Matrix::is_aligned` holds.
  [[nodiscard]] Part add(std::int64_t rows, std::int64_t columns, DType dtype) {
    return add(rows, aligned_row_bytes(dtype, columns));
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  std::int64_t bytes_ = 0;
};

}  // namespace narrowgauge
