#include "formats/selection.h"

#include <algorithm>
#include <array>
#include <memory>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/elements.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

/// Act-order sends every code of a model through here, so they are spread over bytes first, where
/// picking one needs no shift and no branch.
void take_nibbles(std::span<const std::byte> row, const Indices& columns, std::byte filler,
                  std::byte* target) {
  static_assert(kPadding == -1);
  std::vector<std::byte> spread(1 + 2 * row.size(), filler & std::byte{0xF});
  std::byte* codes = spread.data() + 1;
  for (std::size_t index = 0; index < row.size(); ++index) {
    codes[2 * index] = row[index] & std::byte{0xF};
    codes[2 * index + 1] = row[index] >> 4;
  }
  const std::span<const std::int64_t> picks = columns;
  for (std::size_t pair = 0; pair < picks.size() / 2; ++pair) {
    target[pair] = codes[picks[2 * pair]] | codes[picks[2 * pair + 1]] << 4;
  }
  if (picks.size() % 2 == 1) {
    target[picks.size() / 2] = codes[picks.back()];
  }
}

}  // namespace

Indices index_range(std::int64_t first, std::int64_t count, std::int64_t limit) {
  Indices indices(count);
  for (std::int64_t i = 0; i < count; ++i) {
    indices[i] = first + i < limit ? first + i : kPadding;
  }
  return indices;
}

Indices inverse_of(const Indices& indices, std::int64_t count) {
  Indices positions(count);
  for (std::int64_t position = 0; position < std::ssize(indices); ++position) {
    if (indices[position] != kPadding) {
      positions[indices[position]] = position;
    }
  }
  return positions;
}

Indices indices_in(const Tensor& vector) {
  const auto* first = static_cast<const std::int32_t*>(vector.data());
  return {first, first + vector.elements()};
}

Tensor index_tensor(const Indices& indices) {
  Tensor vector = Tensor::allocate(DType::i32, {std::ssize(indices)});
  std::ranges::copy(indices, static_cast<std::int32_t*>(vector.data()));
  return vector;
}

void require_host_axes(const Tensor& tensor, int axes, std::string_view operation) {
  require(tensor.device().is_host(), operation, ": tensors must be on the host, got ",
          tensor.device());
  require(std::ssize(tensor.shape()) >= axes, operation, ": the shape must have ", axes,
          " or more axes, got ", tensor.shape());
}

Tensor zero_filled(DType type, const Shape& shape) {
  // In pieces, so that the pages are first touched in parallel.
  constexpr std::int64_t kPiece = std::int64_t{1} << 21;
  Tensor tensor = Tensor::allocate(type, shape);
  const std::span<std::byte> bytes = bytes_in(tensor);
  const std::int64_t size = std::ssize(bytes);
  parallel_for({.items = ceil_div(size, kPiece), .item_cost = kPiece}, [&](std::int64_t piece) {
    std::fill_n(&bytes[piece * kPiece], std::min(kPiece, size - piece * kPiece), std::byte{0});
  });
  return tensor;
}

Tensor with_plain_rows(const Tensor& tensor) {
  return is_matrix(tensor) && is_element_aligned(tensor) ? tensor : convert(tensor, tensor.dtype());
}

Tensor reshaped(const Tensor& dense, const Shape& shape, std::optional<DType> type) {
  return Tensor::view(dense.data(), type.value_or(dense.dtype()), shape,
                      {.owner = std::make_shared<Tensor>(dense)});
}

std::vector<float> load_row(const Tensor& tensor, std::int64_t row) {
  std::vector<float> values(columns_of(tensor));
  load_numbers(as_matrix(tensor, "a tensor").row(row), tensor.dtype(), values);
  return values;
}

void store_row(const Tensor& tensor, std::int64_t row, std::span<const float> values) {
  store_numbers(as_matrix(tensor, "a tensor").row(row), tensor.dtype(), values);
}

Tensor take_rows(const Tensor& tensor, const Indices& rows, float padding) {
  const Tensor plain = with_plain_rows(tensor);
  Tensor result = Tensor::allocate(tensor.dtype(), {std::ssize(rows), columns_of(tensor)});
  const Matrix source = as_matrix(plain, "a tensor");
  const Matrix target = as_matrix(result, "a tensor");
  parallel_for({.items = std::ssize(rows), .item_cost = target.row_bytes}, [&](std::int64_t row) {
    if (rows[row] == kPadding) {
      store_row(result, row, std::vector(columns_of(tensor), padding));
    } else {
      std::copy_n(source.row(rows[row]), target.row_bytes, target.row(row));
    }
  });
  return result;
}

Tensor take_columns(const Tensor& tensor, const Indices& columns, float padding) {
  const Tensor plain = with_plain_rows(tensor);
  const std::int64_t count = std::ssize(columns);
  Shape shape = tensor.shape();
  shape.back() = count;
  Tensor result = Tensor::allocate(tensor.dtype(), shape);
  const Matrix source = as_matrix(plain, "a tensor");
  const Matrix target = as_matrix(result, "a tensor");
  std::array<std::byte, sizeof(std::int64_t)> filler = {};
  store_number(filler.data(), tensor.dtype(), 0, padding);

  with_bit_width(tensor.dtype(), [&]<int bits>(BitWidth<bits> /*width*/) {
    parallel_for({.items = rows_of(tensor), .item_cost = count}, [&](std::int64_t row) {
      const std::byte* from = source.row(row);
      std::byte* to = target.row(row);
      if constexpr (bits == 4) {
        take_nibbles({from, from + bytes_of(tensor.dtype(), columns_of(tensor))}, columns,
                     filler[0], to);
        return;
      }
      std::int64_t position = 0;
      for (const std::int64_t column : columns) {
        const bool pads = column == kPadding;
        copy_element<bits>(pads ? filler.data() : from, pads ? 0 : column, to, position++);
      }
    });
  });
  return result;
}

}  // namespace narrowgauge
