#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.h"
#include "formats/limits.h"

// Checks of the tensors that callers pass. `what` names the operation and the argument.
namespace narrowgauge {

template <class T>
[[nodiscard]] T* data_of(const std::optional<Tensor>& tensor) {
  return tensor ? static_cast<T*>(tensor->data()) : nullptr;
}

void check_float(DType dtype, std::string_view what);

void check_positive(float number, std::string_view what);

/// That kernels on `device` can address the elements.
void check_place(const Tensor& tensor, std::string_view what, Device device);

/// The same, and that it is dense and has this type and shape. Axes of extent 1 are not compared.
void check_array(const Tensor& tensor, std::string_view what, Device device, DType dtype,
                 const Shape& shape);

/// A view in which the axes from `first` on are one. Throws unless they are contiguous.
[[nodiscard]] Tensor merge_axes(const Tensor& tensor, std::string_view what, std::int64_t first);

/// The rows of an argument.
struct CheckedRows {
  Tensor tensor;
  Matrix matrix;
  std::int64_t count = 0;
  /// Set if the columns are not contiguous.
  std::optional<std::int64_t> column_bytes = {};

  /// Contiguous rows at one distance.
  [[nodiscard]] static CheckedRows input(const Tensor& tensor, std::string_view what,
                                         Device device);

  /// The same, or a matrix with any strides.
  [[nodiscard]] static CheckedRows strided_input(const Tensor& tensor, std::string_view what,
                                                 Device device);

  /// Contiguous rows that follow one another.
  [[nodiscard]] static CheckedRows output(const Tensor& tensor, std::string_view what,
                                          Device device);

  /// Exact for separate buffers and for columns of one buffer; otherwise it errs towards yes.
  [[nodiscard]] bool may_overlap(const CheckedRows& output) const;
};

}  // namespace narrowgauge
