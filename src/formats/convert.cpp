#include <algorithm>
#include <array>
#include <cstring>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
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
void copy_element(const std::byte* source, std::int64_t from, std::byte* target, std::int64_t to) {
  if constexpr (bits == 4) {
    // Rows are filled in order, so an even element may clear the nibble after it.
    const std::byte nibble = (source[from >> 1] >> (4 * (from & 1))) & std::byte{0xF};
    target[to / 2] = to % 2 == 0 ? nibble : target[to / 2] | (nibble << 4);
  } else {
    std::memcpy(target + to * (bits / 8), source + from * (bits / 8), bits / 8);
  }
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

auto band_gatherer(DType type) {
  switch (bit_width(type)) {
    case 4:
      return gather_band<4>;
    case 8:
      return gather_band<8>;
    case 16:
      return gather_band<16>;
    case 32:
      return gather_band<32>;
    default:
      return gather_band<64>;
  }
}

/// A dense copy, bit for bit, of a tensor with any strides.
Tensor gather(const Tensor& source) {
  Tensor dense = Tensor::allocate(source.dtype(), source.shape());
  const Matrix target = as_matrix(dense, "convert");
  const auto gather_one = band_gatherer(source.dtype());
  parallel_for(
      {.items = ceil_div(rows_of(source), kBandRows), .item_cost = kBandRows * columns_of(source)},
      [&](std::int64_t band) { gather_one(source, target, band * kBandRows); });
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
