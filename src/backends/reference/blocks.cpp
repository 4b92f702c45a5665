#include <algorithm>
#include <cstring>

#include "backends/reference/encoding.h"
#include "backends/reference/kernels.h"
#include "core/parallel.h"
#include "ops/scale_layouts.h"

namespace narrowgauge::reference {
namespace {

ScaleMatrix block_scales_of(const BlockView& view) {
  return {.layout = view.scale_layout, .rows = view.outer, .columns = view.blocks() * view.inner};
}

/// Of the scale of an element of a row.
std::int64_t scale_index(const BlockView& view, std::int64_t row, std::int64_t element) {
  const std::int64_t block = element / view.inner / view.block_size();
  if (view.shares_scales()) {
    return block;
  }
  return block_scales_of(view).index(row, block * view.inner + element % view.inner);
}

Workload rows_of(const BlockView& view, int threads) {
  return {.items = view.outer, .item_cost = view.axis * view.inner, .threads = threads};
}

void quantize_with_shared_scales(const BlockQuantize::Problem& problem,
                                 const BlockQuantize::Operands& operands, int threads) {
  const BlockView& view = problem.view;
  std::vector<Encoding> encodings(view.blocks());
  for (std::int64_t index = 0; index < view.blocks(); ++index) {
    encodings[index] = static_encoding(problem.scaling, given_number(operands.given, index));
    store_number(bytes(operands.scales), DType::f32, index, encodings[index].scale);
  }
  parallel_for(rows_of(view, threads), [&](std::int64_t row) {
    std::vector<float> values = read(operands.values.row(row), view.values, view.axis * view.inner);
    for (std::int64_t element = 0; element < std::ssize(values); ++element) {
      values[element] = encodings[scale_index(view, row, element)](values[element]);
    }
    store_numbers(operands.codes.row(row), view.quantization.element, values);
  });
}

void quantize_row_in_blocks(const BlockView& view, const BlockScaling& scaling,
                            const BlockQuantize::Operands& operands, std::int64_t row) {
  std::vector<float> values = read(operands.values.row(row), view.values, view.axis * view.inner);
  for (std::int64_t begin = 0; begin < view.axis; begin += view.block_size()) {
    std::vector<float> block(std::min(view.block_size(), view.axis - begin));
    for (std::int64_t first = begin * view.inner; first < (begin + 1) * view.inner; ++first) {
      for (std::int64_t i = 0; i < std::ssize(block); ++i) {
        block[i] = values[first + i * view.inner];
      }
      const Encoding encoding = scaling.encoding(block);
      store_number(bytes(operands.scales), view.quantization.scale_type,
                   scale_index(view, row, first), encoding.scale);
      for (std::int64_t i = 0; i < std::ssize(block); ++i) {
        values[first + i * view.inner] = encoding(block[i]);
      }
    }
  }
  store_numbers(operands.codes.row(row), view.quantization.element, values);
}

}  // namespace

void compute(const BlockQuantize::Problem& problem, const BlockQuantize::Operands& operands,
             int threads) {
  const BlockView& view = problem.view;
  if (view.shares_scales()) {
    quantize_with_shared_scales(problem, operands, threads);
    return;
  }
  const BlockScaling scaling = {
      .quantization = view.quantization,
      .power_of_two = problem.power_of_two_scales,
      .outer = outer_scale(view.quantization, problem.scaling, operands.given)};
  if (view.quantization.outer_block) {
    *operands.outer_scale = scaling.outer;
  }
  if (view.scale_layout != ScaleLayout::row_major) {
    std::memset(operands.scales, 0, block_scales_of(view).size());
  }
  parallel_for(rows_of(view, threads),
               [&](std::int64_t row) { quantize_row_in_blocks(view, scaling, operands, row); });
}

void compute(const BlockView& view, const BlockDequantize::Operands& operands, int threads) {
  const Quantization& format = view.quantization;
  const auto* scales = static_cast<const std::byte*>(operands.scales);
  parallel_for(rows_of(view, threads), [&](std::int64_t row) {
    float outer = 1;
    if (format.outer_block) {
      outer = operands.outer_scales[format.outer_block->rows == Block::kWhole ? 0 : row];
    }
    std::vector<float> values =
        read(operands.codes.row(row), format.element, view.axis * view.inner);
    for (std::int64_t element = 0; element < std::ssize(values); ++element) {
      const std::int64_t index = scale_index(view, row, element);
      if (format.zero_points != ZeroPoints::none) {
        values[element] -= static_cast<float>(operands.zeros[index]);
      }
      const float scale = scales != nullptr ? load_number(scales, format.scale_type, index) : 1;
      values[element] *= scale * outer;
    }
    store_numbers(operands.values.row(row), view.values, values);
  });
}

}  // namespace narrowgauge::reference
