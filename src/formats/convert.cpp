#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/elements.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

/// Rows gathered together, so that a transposed source is read in whole cache lines.
constexpr std::int64_t kBandRows = 16;

/// Elements from a tensor's data to the start of one of its rows.
std::int64_t row_offset(const Tensor& tensor, std::int64_t row) {
  std::int64_t offset = 0;
  for (std::size_t axis = tensor.shape().size() - 1; axis-- > 0;) {
    offset += row % tensor.shape()[axis] * tensor.strides()[axis];
    row /= tensor.shape()[axis];
  }
  return offset;
}

template <int bits>
void gather_band(const Tensor& source, Matrix target, std::int64_t first_row) {
  constexpr std::int64_t kTileColumns = 16;
  const auto* data = static_cast<const std::byte*>(source.data());
  const std::int64_t rows = std::min(kBandRows, rows_of(source) - first_row);
  const std::int64_t columns = columns_of(source);
  const std::int64_t stride = source.strides().back();

  std::array<std::int64_t, kBandRows> offsets = {};
  for (std::int64_t row = 0; row < rows; ++row) {
    offsets[row] = row_offset(source, first_row + row);
  }
  for (std::int64_t begin = 0; begin < columns; begin += kTileColumns) {
    const std::int64_t end = std::min(begin + kTileColumns, columns);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = begin; column < end; ++column) {
        copy_element<bits>(data, offsets[row] + column * stride, target.row(first_row + row),
                           column);
      }
    }
  }
}

/// A dense copy, bit for bit, of a tensor with any strides.
Tensor gather(const Tensor& source) {
  Tensor dense = Tensor::allocate(source.dtype(), source.shape());
  const Matrix target = as_matrix(dense, "convert");
  const Workload bands = {.items = ceil_div(rows_of(source), kBandRows),
                          .item_cost = kBandRows * columns_of(source)};
  with_bit_width(source.dtype(), [&]<int bits>(BitWidth<bits> /*width*/) {
    parallel_for(bands,
                 [&](std::int64_t band) { gather_band<bits>(source, target, band * kBandRows); });
  });
  return dense;
}

Tensor convert_rows(const Tensor& tensor, DType type) {
  constexpr std::int64_t kRun = 1024;
  Tensor result = Tensor::allocate(type, tensor.shape());
  const Matrix source = as_matrix(tensor, "convert");
  const Matrix target = as_matrix(result, "convert");
  const std::int64_t columns = columns_of(tensor);

  parallel_for({.items = rows_of(tensor), .item_cost = columns}, [&](std::int64_t row) {
    if (type == tensor.dtype()) {
      std::copy_n(source.row(row), target.row_bytes, target.row(row));
      return;
    }
    std::array<float, kRun> buffer;
    for (std::int64_t begin = 0; begin < columns; begin += kRun) {
      const std::span<float> values(buffer.data(), std::min(kRun, columns - begin));
      load_numbers(source.row(row) + bytes_of(tensor.dtype(), begin), tensor.dtype(), values);
      store_numbers(target.row(row) + bytes_of(type, begin), type, values);
    }
  });
  return result;
}

}  // namespace

Tensor convert(const Tensor& tensor, DType type) {
  require(tensor.device().is_host(), "convert: the tensor must be on the host, got ",
          tensor.device());
  if (tensor.elements() == 0) {
    return Tensor::allocate(type, tensor.shape());
  }
  if (is_matrix(tensor)) {
    return convert_rows(tensor, type);
  }
  const Tensor dense = gather(tensor);
  return type == dense.dtype() ? dense : convert_rows(dense, type);
}

}  // namespace narrowgauge
