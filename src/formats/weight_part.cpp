#include "formats/weight_part.h"

#include <algorithm>
#include <optional>

#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

Indices indices_of(const Interval& interval) {
  return index_range(interval.first, interval.count, interval.end());
}

/// The block of each index, counted from block `first`.
Indices blocks_at(const Interval& interval, std::int64_t extent, std::int64_t first = 0) {
  Indices blocks = indices_of(interval);
  for (std::int64_t& index : blocks) {
    index = block_index(index, extent) - first;
  }
  return blocks;
}

Interval touched_blocks(const Interval& interval, std::int64_t extent) {
  const std::int64_t first = block_index(interval.first, extent);
  return {first, block_index(interval.end() - 1, extent) + 1 - first};
}

template <class Change>
void change_tables(WeightTensors& tensors, const Change& change) {
  for (std::optional<Tensor>* table : {&tensors.scales, &tensors.zeros}) {
    if (*table) {
      *table = change(**table);
    }
  }
}

void keep_outputs(Quantization& format, WeightTensors& tensors, const Interval& outputs) {
  const std::int64_t extent = format.block.rows;
  const bool starts_block = extent == Block::kWhole || outputs.first % extent == 0;
  const Indices blocks =
      starts_block ? indices_of(touched_blocks(outputs, extent)) : blocks_at(outputs, extent);
  change_tables(tensors, [&](const Tensor& table) { return take_rows(table, blocks); });
  if (!starts_block) {
    format.block.rows = 1;
  }
  if (format.outer_block == kPerRow) {
    tensors.outer_scales = take_rows(tensors.outer_scales.value(), indices_of(outputs));
  }
}

void keep_inputs(const Quantization& format, WeightTensors& tensors, const Interval& inputs) {
  if (tensors.input_multipliers) {
    tensors.input_multipliers = take_columns(*tensors.input_multipliers, indices_of(inputs));
  }
  if (tensors.groups) {
    tensors.groups = take_columns(*tensors.groups, indices_of(inputs));
    return;
  }
  const std::int64_t size = format.block.columns;
  const Interval groups = touched_blocks(inputs, size);
  change_tables(tensors,
                [&](const Tensor& table) { return take_columns(table, indices_of(groups)); });
  if (size != Block::kWhole && inputs.first % size != 0) {
    tensors.groups = index_tensor(blocks_at(inputs, size, groups.first));
  }
}

}  // namespace

Interval Interval::widened(std::int64_t block, std::int64_t extent) const {
  if (block == Block::kWhole) {
    return {.count = extent};
  }
  const std::int64_t start = first / block * block;
  return {start, std::min(round_up(end(), block), extent) - start};
}

Tensor part_of(const Tensor& matrix, const WeightPart& part) {
  const Interval& inputs = part.inputs;
  const Tensor rows = matrix.slice(0, part.outputs.first, part.outputs.end());
  if (inputs.count == columns_of(matrix)) {
    return rows;
  }
  const bool splits_byte =
      bit_width(matrix.dtype()) == 4 && (inputs.first % 2 != 0 || inputs.end() % 2 != 0);
  return splits_byte ? take_columns(rows, indices_of(inputs))
                     : rows.slice(1, inputs.first, inputs.end());
}

QuantizedWeight part_of(const QuantizedWeight& weight, const WeightPart& part) {
  WeightTensors tensors = weight.tensors();
  tensors.codes = part_of(weight.codes(), part);
  return part_of(spec_of(weight), tensors, part);
}

QuantizedWeight part_of(const WeightSpec& spec, WeightTensors tensors, const WeightPart& part) {
  Scheme scheme = spec.scheme;
  if (scheme.weights && part.outputs.count != spec.n) {
    keep_outputs(*scheme.weights, tensors, part.outputs);
  }
  if (part.inputs.count != spec.k) {
    keep_inputs(scheme.weights.value_or(Quantization{}), tensors, part.inputs);
  }
  return {scheme, tensors};
}

}  // namespace narrowgauge
