#include "formats/row_decoder.h"

#include <algorithm>
#include <functional>

#include "formats/blocks.h"

namespace narrowgauge {

RowDecoder::RowDecoder(const Quantization& format, const WeightTensors& tensors)
    : format_(format),
      tensors_(&tensors),
      groups_(tensors.groups ? indices_in(*tensors.groups) : Indices()) {}

std::vector<float> RowDecoder::block_row(const Tensor& blocks, std::int64_t row) const {
  return load_row(blocks, block_index(row, format_.block.rows));
}

template <class Combine>
void RowDecoder::apply(std::vector<float>& values, const std::vector<float>& entries,
                       Combine combine) const {
  const std::int64_t k = std::ssize(values);
  if (!groups_.empty()) {
    for (std::int64_t column = 0; column < k; ++column) {
      values[column] = combine(values[column], entries[groups_[column]]);
    }
    return;
  }
  const std::int64_t size = format_.block.columns == Block::kWhole ? k : format_.block.columns;
  for (std::int64_t begin = 0; begin < k; begin += size) {
    const float entry = entries[begin / size];
    for (float& value : std::span(values).subspan(begin, std::min(size, k - begin))) {
      value = combine(value, entry);
    }
  }
}

std::vector<float> RowDecoder::integers(std::int64_t row) const {
  std::vector<float> values = load_row(tensors_->codes, row);
  if (format_.zero_points == ZeroPoints::integer) {
    apply(values, block_row(tensors_->zeros.value(), row), std::minus());
  }
  if (format_.scale_type == DType::u8) {
    apply(values, block_row(tensors_->scales.value(), row), std::multiplies());
  }
  return values;
}

std::vector<float> RowDecoder::values(std::int64_t row) const {
  std::vector<float> values = integers(row);
  if (format_.scale_type != DType::u8) {
    apply(values, block_row(tensors_->scales.value(), row), std::multiplies());
  }
  if (format_.zero_points == ZeroPoints::offset) {
    apply(values, block_row(tensors_->zeros.value(), row), std::plus());
  }
  if (format_.outer_block) {
    const std::int64_t outer_row = block_index(row, format_.outer_block->rows);
    const float outer = load_row(tensors_->outer_scales.value(), outer_row).front();
    for (float& value : values) {
      value *= outer;
    }
  }
  return values;
}

}  // namespace narrowgauge
