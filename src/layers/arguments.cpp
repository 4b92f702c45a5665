#include "layers/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/check.h"

namespace narrowgauge {
namespace {

void check_extents(const Tensor& tensor, std::string_view what) {
  require(!tensor.shape().empty(), what, " must have at least one axis, got a scalar");
  require(rows_of(tensor) <= kMaxExtent && columns_of(tensor) <= kMaxExtent, what,
          " may have at most 2^30 rows and 2^30 columns, got ", tensor.shape());
}

Shape without_unit_axes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

/// The addresses that some rows reach.
struct Reach {
  /// Of one row, gaps between its columns included.
  std::int64_t width = 0;
  std::intptr_t lowest = 0;
  std::intptr_t end = 0;

  explicit Reach(const CheckedRows& rows) {
    const DType dtype = rows.tensor.dtype();
    const std::int64_t columns = columns_of(rows.tensor);
    const std::int64_t across = (columns - 1) * rows.column_bytes.value_or(0);
    const std::int64_t down = (rows.count - 1) * rows.matrix.row_bytes;
    width = rows.column_bytes ? std::abs(across) + bytes_of(dtype, 1) : bytes_of(dtype, columns);
    lowest = reinterpret_cast<std::intptr_t>(rows.matrix.data) + std::min<std::int64_t>(across, 0) +
             std::min<std::int64_t>(down, 0);
    end = lowest + std::abs(down) + width;
  }
};

}  // namespace

void check_float(DType dtype, std::string_view what) {
  require(is_float(dtype), what, " must be float32, float16 or bfloat16, got ", dtype);
}

void check_positive(float number, std::string_view what) {
  require(std::isfinite(number) && number > 0, what, " must be finite and positive, got ", number);
}

void check_place(const Tensor& tensor, std::string_view what, Device device) {
  require(share_memory(tensor.device(), device), what, " must be on the device of the call, ",
          device, ", got ", tensor.device());
  require(is_element_aligned(tensor), what, " must be aligned to the size of a ", tensor.dtype(),
          ", got the address ", tensor.data());
}

void check_array(const Tensor& tensor, std::string_view what, Device device, DType dtype,
                 const Shape& shape) {
  require(tensor.dtype() == dtype && without_unit_axes(tensor.shape()) == without_unit_axes(shape),
          what, " must be ", dtype, " ", shape, ", got ", tensor.dtype(), " ", tensor.shape());
  check_place(tensor, what, device);
  require(is_dense(tensor), what, " must be dense, got shape ", tensor.shape(), " with strides ",
          tensor.strides());
}

Tensor merge_axes(const Tensor& tensor, std::string_view what, std::int64_t first) {
  const std::int64_t rank = std::ssize(tensor.shape());
  if (first == rank - 1) {
    return tensor;
  }
  std::int64_t merged = 1;
  for (std::int64_t axis = rank - 1; axis >= first; --axis) {
    const std::int64_t extent = tensor.shape()[axis];
    require(extent == 1 || tensor.strides()[axis] == merged || tensor.elements() == 0, what,
            " must be contiguous from axis ", first, " on, got shape ", tensor.shape(),
            " with strides ", tensor.strides());
    merged *= extent;
  }
  Shape shape(tensor.shape().begin(), tensor.shape().begin() + first);
  std::vector<std::int64_t> strides(tensor.strides().begin(), tensor.strides().begin() + first);
  shape.push_back(merged);
  strides.push_back(1);
  return Tensor::view(tensor.data(), tensor.dtype(), shape,
                      {.device = tensor.device(), .strides = strides});
}

CheckedRows CheckedRows::input(const Tensor& tensor, std::string_view what, Device device) {
  check_extents(tensor, what);
  check_place(tensor, what, device);
  return {.tensor = tensor, .matrix = as_matrix(tensor, what), .count = rows_of(tensor)};
}

CheckedRows CheckedRows::strided_input(const Tensor& tensor, std::string_view what, Device device) {
  if (tensor.shape().size() > 2 || is_matrix(tensor)) {
    return input(tensor, what, device);
  }
  check_extents(tensor, what);
  check_place(tensor, what, device);
  const std::int64_t size = bytes_of(tensor.dtype(), 1);
  const std::int64_t count = rows_of(tensor);
  return {.tensor = tensor,
          .matrix = {.data = static_cast<std::byte*>(tensor.data()),
                     .row_bytes = count > 1 ? tensor.strides().front() * size : 0},
          .count = count,
          .column_bytes = tensor.strides().back() * size};
}

CheckedRows CheckedRows::output(const Tensor& tensor, std::string_view what, Device device) {
  CheckedRows rows = input(tensor, what, device);
  require(rows.matrix.row_bytes >= bytes_of(tensor.dtype(), columns_of(tensor)), what,
          " must have rows that follow one another without overlap, got shape ", tensor.shape(),
          " with strides ", tensor.strides());
  return rows;
}

bool CheckedRows::may_overlap(const CheckedRows& output) const {
  if (tensor.elements() == 0 || output.tensor.elements() == 0) {
    return false;
  }
  const Reach x(*this);
  const Reach y(output);
  if (x.end <= y.lowest || y.end <= x.lowest) {
    return false;
  }
  const std::int64_t distance = output.matrix.row_bytes;
  if (std::abs(matrix.row_bytes) != distance) {
    return true;
  }
  const std::int64_t shift = ((y.lowest - x.lowest) % distance + distance) % distance;
  return shift < x.width || shift + y.width > distance;
}

}  // namespace narrowgauge
