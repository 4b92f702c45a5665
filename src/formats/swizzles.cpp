#include "formats/swizzles.h"

#include <string_view>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "narrowgauge/interchange.h"

namespace narrowgauge {
namespace {

struct RowMajor {
  static std::int64_t size(std::int64_t rows, std::int64_t columns) { return rows * columns; }

  static std::int64_t index(std::int64_t row, std::int64_t column, std::int64_t columns) {
    return row * columns + column;
  }
};

/// Calls `body` with a value whose type has the layout's `size` and `index`.
template <class Body>
auto with_layout(ScaleLayout layout, const Body& body) {
  switch (layout) {
    case ScaleLayout::swizzled_128x4:
      return body(swizzles::Tiles128x4{});
    case ScaleLayout::swizzled_8x4:
      return body(swizzles::Tiles8x4{});
    default:
      return body(RowMajor{});
  }
}

Shape swizzled_shape(Shape shape, ScaleLayout layout) {
  const std::int64_t columns = shape.back();
  shape.pop_back();
  shape.back() = with_layout(
      layout, [&](auto tiles) -> std::int64_t { return tiles.size(shape.back(), columns); });
  return shape;
}

/// Calls `copy(plain byte, swizzled byte)` on the two places of every scale.
template <class Copy>
void pair_up(const Tensor& plain, const Tensor& swizzled, ScaleLayout layout, const Copy& copy) {
  const std::int64_t rows = plain.shape()[plain.shape().size() - 2];
  const std::int64_t columns = columns_of(plain);
  const Matrix plain_rows = as_matrix(plain, "scales");
  const Matrix matrices = as_matrix(swizzled, "swizzled scales");
  with_layout(layout, [&](auto tiles) {
    parallel_for({.items = rows_of(plain), .item_cost = columns}, [&](std::int64_t row) {
      std::byte* matrix = matrices.row(row / rows);
      for (std::int64_t column = 0; column < columns; ++column) {
        copy(plain_rows.row(row)[column], matrix[tiles.index(row % rows, column, columns)]);
      }
    });
  });
}

void require_byte_scales(const Tensor& scales, std::string_view operation) {
  require(bit_width(scales.dtype()) == 8, operation, ": scales must be one byte each, got ",
          scales.dtype());
}

/// Where each row goes.
Indices shuffle_targets(const Tensor& matrix, std::int64_t epilogue_tile,
                        std::string_view operation) {
  require_host_axes(matrix, 2, operation);
  require(epilogue_tile > 0, operation, ": the epilogue tile must be positive, got ",
          epilogue_tile);
  const int block_rows = epilogue_tile % 128 == 0 ? 32 : 16;
  require(matrix.shape()[matrix.shape().size() - 2] % block_rows == 0, operation,
          ": the number of rows must be a multiple of ", block_rows, ", got the shape ",
          matrix.shape());
  Indices targets(rows_of(matrix));
  for (std::int64_t row = 0; row < std::ssize(targets); ++row) {
    targets[row] = swizzles::shuffled_row(row, block_rows);
  }
  return targets;
}

}  // namespace

Tensor swizzle_scales(const Tensor& scales, ScaleLayout layout) {
  require_host_axes(scales, 2, "swizzle_scales");
  require_byte_scales(scales, "swizzle_scales");
  Tensor result = zero_filled(scales.dtype(), swizzled_shape(scales.shape(), layout));
  pair_up(with_plain_rows(scales), result, layout,
          [](std::byte plain, std::byte& swizzled) { swizzled = plain; });
  return result;
}

Tensor unswizzle_scales(const Tensor& swizzled, ScaleLayout layout, const Shape& shape) {
  require_host_axes(swizzled, 1, "unswizzle_scales");
  require_byte_scales(swizzled, "unswizzle_scales");
  require(shape.size() >= 2, "unswizzle_scales: the shape must be [..., rows, columns], got ",
          shape);
  const std::int64_t scales = dense_bytes(DType::u8, shape);
  const Shape expected = swizzled_shape(shape, layout);
  // Engines keep these bytes flat, or under the padded matrix's shape.
  require(swizzled.elements() == dense_bytes(DType::u8, expected), "unswizzle_scales: the ", scales,
          " scales of ", shape, " take ", expected, " bytes, got ", swizzled.shape());
  Tensor result = Tensor::allocate(swizzled.dtype(), shape);
  pair_up(result, reshaped(convert(swizzled, swizzled.dtype()), expected), layout,
          [](std::byte& plain, std::byte source) { plain = source; });
  return result;
}

Tensor shuffle_rows(const Tensor& matrix, std::int64_t epilogue_tile) {
  const Indices targets = shuffle_targets(matrix, epilogue_tile, "shuffle_rows");
  return reshaped(take_rows(matrix, inverse_of(targets, std::ssize(targets))), matrix.shape());
}

Tensor unshuffle_rows(const Tensor& matrix, std::int64_t epilogue_tile) {
  const Indices targets = shuffle_targets(matrix, epilogue_tile, "unshuffle_rows");
  return reshaped(take_rows(matrix, targets), matrix.shape());
}

}  // namespace narrowgauge
