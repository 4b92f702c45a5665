#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/arithmetic.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge {

[[nodiscard]] constexpr bool is_float(DType type) {
  return type == DType::f32 || type == DType::f16 || type == DType::bf16;
}

[[nodiscard]] inline std::int64_t bytes_of(DType type, std::int64_t elements) {
  return ceil_div(elements * bit_width(type), 8);
}

/// Contiguous rows at a fixed distance: all that kernels see of a tensor. The type and the extents
/// are part of the operation's problem.
struct Matrix {
  std::byte* data = nullptr;
  std::int64_t row_bytes = 0;

  template <class T = std::byte>
  [[nodiscard]] T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(data + index * row_bytes);
  }

  /// Whether every row starts on a 16-byte boundary.
  [[nodiscard]] bool is_aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && row_bytes % 16 == 0;
  }
};

/// Flattens the leading axes. Throws, naming `what`, if the strides do not allow it.
[[nodiscard]] Matrix as_matrix(const Tensor& tensor, std::string_view what);

}  // namespace narrowgauge
