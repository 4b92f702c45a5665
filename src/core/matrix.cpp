#include "core/matrix.h"

#include <optional>

#include "core/check.h"

namespace narrowgauge {
namespace {

std::optional<std::int64_t> row_distance(const Tensor& tensor) {
  if (tensor.elements() <= 1) {
    return bytes_of(tensor.dtype(), columns_of(tensor));
  }
  return row_bytes_of(tensor.dtype(), tensor.shape(), tensor.strides());
}

}  // namespace

/// The stride of an axis of extent 1 is never used, and frameworks leave anything there.
std::optional<std::int64_t> row_bytes_of(DType dtype, std::span<const std::int64_t> shape,
                                         std::span<const std::int64_t> strides) {
  if (shape.back() > 1 && strides.back() != 1) {
    return std::nullopt;
  }

  std::int64_t rows = 1;
  std::int64_t row_stride = 0;
  for (std::size_t axis = shape.size() - 1; axis-- > 0;) {
    if (rows == 1) {
      row_stride = strides[axis];
    } else if (shape[axis] > 1 && strides[axis] != rows * row_stride) {
      return std::nullopt;
    }
    rows *= shape[axis];
  }
  if (rows == 1) {
    return bytes_of(dtype, shape.back());
  }
  const std::int64_t bits = row_stride * bit_width(dtype);
  return bits % 8 == 0 ? std::optional(bits / 8) : std::nullopt;
}

std::int64_t rows_of(const Tensor& tensor) {
  std::int64_t rows = 1;
  for (std::size_t axis = 0; axis + 1 < tensor.shape().size(); ++axis) {
    rows *= tensor.shape()[axis];
  }
  return rows;
}

std::int64_t columns_of(const Tensor& tensor) {
  return tensor.shape().empty() ? 1 : tensor.shape().back();
}

bool is_dense(const Tensor& tensor) {
  return row_distance(tensor) == bytes_of(tensor.dtype(), columns_of(tensor));
}

std::span<std::byte> bytes_in(const Tensor& dense) {
  const std::int64_t bytes = rows_of(dense) * bytes_of(dense.dtype(), columns_of(dense));
  return {static_cast<std::byte*>(dense.data()), static_cast<std::size_t>(bytes)};
}

bool is_element_aligned(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data()) % bytes_of(tensor.dtype(), 1) == 0;
}

bool is_matrix(const Tensor& tensor) {
  return row_distance(tensor).has_value();
}

Matrix as_matrix(const Tensor& tensor, std::string_view what) {
  const std::optional<std::int64_t> distance = row_distance(tensor);
  if (!distance) {
    throw InvalidArgument(concat(what,
                                 " must have contiguous rows at one fixed distance, got shape ",
                                 tensor.shape(), " with strides ", tensor.strides()));
  }
  return {.data = static_cast<std::byte*>(tensor.data()), .row_bytes = *distance};
}

}  // namespace narrowgauge
