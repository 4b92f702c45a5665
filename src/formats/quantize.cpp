// Round-to-nearest quantization of weights.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/scale_choice.h"
#include "formats/selection.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

/// One for each group of a row, or of a block of rows.
using Reaches = std::vector<Reach>;

std::span<float> group_of(std::span<float> row, std::int64_t group, std::int64_t size) {
  return row.subspan(group * size, std::min(size, std::ssize(row) - group * size));
}

Reaches measure_row(std::span<float> values, std::int64_t row, std::int64_t group_size) {
  Reaches reaches(ceil_div(std::ssize(values), group_size));
  for (std::int64_t group = 0; group < std::ssize(reaches); ++group) {
    reaches[group] = checked_reach(group_of(values, group, group_size), row, group * group_size);
  }
  return reaches;
}

/// A pass of its own over the weight, for blocks that span several rows.
std::vector<Reaches> measure_blocks(const Tensor& weight, const Block& block) {
  const std::int64_t n = rows_of(weight);
  const std::int64_t k = columns_of(weight);
  std::vector<Reaches> rows(n);
  parallel_for({.items = n, .item_cost = k}, [&](std::int64_t row) {
    std::vector<float> values = load_row(weight, row);
    rows[row] = measure_row(values, row, block.columns == Block::kWhole ? k : block.columns);
  });

  const Shape counts = blocks_of(block, n, k);
  std::vector<Reaches> blocks(counts[0], Reaches(counts[1]));
  for (std::int64_t row = 0; row < n; ++row) {
    for (std::int64_t group = 0; group < counts[1]; ++group) {
      blocks[block_index(row, block.rows)][group].include(rows[row][group]);
    }
  }
  return blocks;
}

/// Turns weights into codes, all but the final rounding.
void scale_down(std::span<float> values, const BlockScale& block, float outer,
                ZeroPoints zero_points) {
  // Two tiny scales may have a product of zero.
  const float product = block.scale * outer;
  const float divisor = product == 0 ? std::numeric_limits<float>::min() : product;
  const float offset = zero_points == ZeroPoints::offset ? block.zero * outer : 0;
  // Adding -0 changes no number, not even the sign of a zero.
  const float zero = zero_points == ZeroPoints::integer ? block.zero : -0.0F;
  for (float& value : values) {
    value = (value - offset) / divisor + zero;
  }
}

/// Quantizes rows independently, once all that they share has been measured.
class RowQuantizer {
 public:
  RowQuantizer(const Tensor& weight, const WeightSpec& spec)
      : weight_(weight),
        format_(spec.scheme.weights.value()),
        group_size_(spec.group_size()),
        tensors_(allocate_tensors(spec)) {
    if (format_.block.rows != 1) {
      shared_blocks_ = measure_blocks(weight, format_.block);
    }
    if (format_.outer_block == kPerTensor) {
      whole_ = measure_blocks(weight, kPerTensor).front().front();
    }
  }

  void quantize(std::int64_t row) const {
    std::vector<float> values = load_row(weight_, row);
    const Reaches reaches = format_.block.rows == 1
                                ? measure_row(values, row, group_size_)
                                : shared_blocks_[block_index(row, format_.block.rows)];
    const float outer = outer_scale(reaches);
    std::vector<float> scales(reaches.size());
    std::vector<float> zeros(reaches.size());
    for (std::int64_t group = 0; group < std::ssize(reaches); ++group) {
      const BlockScale block = choose_block_scale(reaches[group], outer, format_);
      require(std::isfinite(block.scale) && std::isfinite(block.zero),
              "quantize: the weights of row ", row, " are too large for ", format_.scale_type,
              " scales");
      scales[group] = block.scale;
      zeros[group] = block.zero;
      scale_down(group_of(values, group, group_size_), block, outer, format_.zero_points);
    }
    store_row(tensors_.codes, row, values);
    store_shared(tensors_.scales, format_.block, row, scales);
    store_shared(tensors_.zeros, format_.block, row, zeros);
    store_shared(tensors_.outer_scales, format_.outer_block.value_or(kPerRow), row, {&outer, 1});
  }

  [[nodiscard]] const WeightTensors& tensors() const { return tensors_; }

 private:
  /// It covers whole blocks, so that all the rows of a block arrive at the same scales.
  [[nodiscard]] float outer_scale(const Reaches& reaches) const {
    if (!format_.outer_block) {
      return 1;
    }
    Reach reach = whole_;
    for (const Reach& group : reaches) {
      reach.include(group);
    }
    return choose_outer_scale(reach, format_);
  }

  /// The first row of a block writes for all.
  static void store_shared(const std::optional<Tensor>& tensor, const Block& block,
                           std::int64_t row, std::span<const float> values) {
    const std::int64_t index = block_index(row, block.rows);
    if (tensor && row == index * block.rows) {
      store_row(*tensor, index, values);
    }
  }

  Tensor weight_;
  Quantization format_;
  std::int64_t group_size_;
  WeightTensors tensors_;
  std::vector<Reaches> shared_blocks_;
  Reach whole_;
};

}  // namespace

QuantizedWeight quantize(const Tensor& weight, const Scheme& scheme) {
  validate(scheme);
  QuantizedWeight plain({}, {.codes = weight});
  const Workload rows = {.items = plain.out_features(), .item_cost = plain.in_features()};
  if (!scheme.weights) {
    parallel_for(rows, [&](std::int64_t row) {
      static_cast<void>(checked_reach(load_row(plain.codes(), row), row, 0));
    });
    return plain;
  }

  const WeightSpec spec = {.scheme = scheme,
                           .element = scheme.weights->element,
                           .n = plain.out_features(),
                           .k = plain.in_features()};
  validate(spec);
  const RowQuantizer quantizer(plain.codes(), spec);
  parallel_for(rows, [&](std::int64_t row) { quantizer.quantize(row); });
  return {scheme, quantizer.tensors()};
}

}  // namespace narrowgauge
