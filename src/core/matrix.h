#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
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

[[nodiscard]] inline Matrix from_row(const Matrix& rows, std::int64_t row) {
  return {rows.row(row), rows.row_bytes};
}

[[nodiscard]] inline Matrix from_column(const Matrix& rows, std::int64_t column, DType dtype) {
  return {rows.data + bytes_of(dtype, column), rows.row_bytes};
}

/// Whether a tensor on one device can be used as it is on the other.
[[nodiscard]] constexpr bool share_memory(Device a, Device b) {
  return a == b || (a.is_host() && b.is_host());
}

/// The product of all extents but the last.
[[nodiscard]] std::int64_t rows_of(const Tensor& tensor);

/// The last extent; 1 for a scalar.
[[nodiscard]] std::int64_t columns_of(const Tensor& tensor);

/// The size of a dense tensor of this type and shape.
[[nodiscard]] std::int64_t dense_bytes(DType dtype, const Shape& shape);

[[nodiscard]] bool is_dense(const Tensor& tensor);

/// The memory of a dense tensor.
[[nodiscard]] std::span<std::byte> bytes_in(const Tensor& dense);

/// Whether the data starts on a multiple of the element size.
[[nodiscard]] bool is_element_aligned(const Tensor& tensor);

/// From row to row of a view with at least one axis, if they are contiguous and evenly spaced.
[[nodiscard]] std::optional<std::int64_t> row_bytes_of(DType dtype,
                                                       std::span<const std::int64_t> shape,
                                                       std::span<const std::int64_t> strides);

/// Whether `as_matrix` would succeed.
[[nodiscard]] bool is_matrix(const Tensor& tensor);

/// Flattens the leading axes. Throws, naming `what`, if the strides do not allow it.
[[nodiscard]] Matrix as_matrix(const Tensor& tensor, std::string_view what);

}  // namespace narrowgauge
