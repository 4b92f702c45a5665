#include "formats/weight_draft.h"

#include <algorithm>
#include <optional>

#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

using Take = Tensor (*)(const Tensor&, const Indices&, float);

void replace(std::optional<Tensor>& tensor, Take take, const Indices& indices, float padding) {
  if (tensor) {
    tensor = take(*tensor, indices, padding);
  }
}

void take_rows_of_scales_and_zeros(WeightTensors& tensors, const Indices& rows) {
  replace(tensors.scales, take_rows, rows, 1);
  replace(tensors.zeros, take_rows, rows, 0);
}

Indices block_indices(std::int64_t count, std::int64_t extent) {
  Indices blocks(count);
  for (std::int64_t i = 0; i < count; ++i) {
    blocks[i] = block_index(i, extent);
  }
  return blocks;
}

/// The old block of each new block of rows, unless one would draw on two. Padding fits into any
/// block that has no zero points.
std::optional<Indices> source_blocks(const Indices& rows, const Quantization& format) {
  const std::int64_t extent = format.block.rows;
  const auto source_of = [&](std::int64_t row) {
    return row == kPadding ? kPadding : block_index(row, extent);
  };
  Indices sources(blocks_of(format.block, std::ssize(rows), 1)[0], kPadding);
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    std::int64_t& source = sources[block_index(i, extent)];
    source = std::max(source, source_of(rows[i]));
  }
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    const bool fits_any = rows[i] == kPadding && format.zero_points == ZeroPoints::none;
    if (!fits_any && sources[block_index(i, extent)] != source_of(rows[i])) {
      return std::nullopt;
    }
  }
  return sources;
}

/// Sets the codes of padding columns to their zero points.
void cancel_zero_points(const Quantization& format, const WeightTensors& tensors,
                        const Indices& columns) {
  if (format.zero_points != ZeroPoints::integer || std::ranges::count(columns, kPadding) == 0) {
    return;
  }
  const Indices groups = tensors.groups ? indices_in(*tensors.groups)
                                        : block_indices(std::ssize(columns), format.block.columns);
  const Matrix codes = as_matrix(tensors.codes, "weight: the codes");
  const Workload rows = {.items = rows_of(tensors.codes), .item_cost = std::ssize(columns)};
  parallel_for(rows, [&](std::int64_t row) {
    const std::vector zeros = load_row(tensors.zeros.value(), block_index(row, format.block.rows));
    for (std::int64_t column = 0; column < std::ssize(columns); ++column) {
      if (columns[column] == kPadding) {
        store_number(codes.row(row), format.element, column, zeros[groups[column]]);
      }
    }
  });
}

}  // namespace

Scheme with_row_scales(Scheme scheme) {
  if (scheme.weights) {
    scheme.weights->block.rows = 1;
    if (scheme.weights->outer_block) {
      scheme.weights->outer_block = kPerRow;
    }
  }
  return scheme;
}

void WeightDraft::widen_to_rows() {
  const std::int64_t n = rows_of(tensors.codes);
  if (scheme.weights && scheme.weights->block.rows != 1) {
    take_rows_of_scales_and_zeros(tensors, block_indices(n, scheme.weights->block.rows));
  }
  if (scheme.weights && scheme.weights->outer_block == kPerTensor) {
    replace(tensors.outer_scales, take_rows, Indices(n, 0), 1);
  }
  scheme = with_row_scales(scheme);
}

void WeightDraft::select_rows(const Indices& rows) {
  if (scheme.weights) {
    const std::optional<Indices> blocks = source_blocks(rows, *scheme.weights);
    const bool has_outer_rows = !blocks || scheme.weights->outer_block == kPerRow;
    if (!blocks) {
      widen_to_rows();
    }
    take_rows_of_scales_and_zeros(tensors, blocks.value_or(rows));
    if (has_outer_rows) {
      replace(tensors.outer_scales, take_rows, rows, 1);
    }
  }
  tensors.codes = take_rows(tensors.codes, rows);
}

void WeightDraft::select_groups(const Indices& groups) {
  // Kernels measure a row's groups against its largest scale, which a filler must not be.
  replace(tensors.scales, take_columns, groups, 0);
  replace(tensors.zeros, take_columns, groups, 0);
}

void WeightDraft::select_columns(const Indices& columns) {
  tensors.codes = take_columns(tensors.codes, columns);
  replace(tensors.groups, take_columns, columns, 0);
  replace(tensors.input_multipliers, take_columns, columns, 0);
  if (scheme.weights) {
    cancel_zero_points(*scheme.weights, tensors, columns);
  }
}

QuantizedWeight with_rows(const QuantizedWeight& weight, const Indices& rows) {
  WeightDraft draft(weight);
  draft.select_rows(rows);
  return draft.finish();
}

}  // namespace narrowgauge
