// Padding, sharding and reordering. Merging is in join.cpp.

#include "narrowgauge/weight_preparation.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/limits.h"
#include "formats/weight_draft.h"
#include "formats/weight_part.h"

namespace narrowgauge {
namespace {

/// The inputs of `range`, which may go past the last. It starts a group, unless there is act-order.
void select_inputs(WeightDraft& draft, WeightSpec spec, const Interval& range) {
  const std::int64_t k = spec.k;
  spec.k = range.count;
  validate(spec);
  if (spec.has_group_scales() && !draft.tensors.groups) {
    const std::int64_t size = spec.group_size();
    draft.select_groups(
        index_range(range.first / size, ceil_div(range.count, size), ceil_div(k, size)));
  }
  // No code cancels the offset of a short last group, so there the padding's input is silenced.
  const bool has_offsets =
      spec.scheme.weights && spec.scheme.weights->zero_points == ZeroPoints::offset;
  const bool pads_a_group = !spec.has_group_scales() || draft.tensors.groups ||
                            (range.first < k && k % spec.group_size() != 0);
  if (has_offsets && pads_a_group && range.end() > k && !draft.tensors.input_multipliers) {
    draft.tensors.input_multipliers = Tensor::allocate(DType::f32, {k});
    store_row(*draft.tensors.input_multipliers, 0, std::vector(k, 1.0F));
  }
  draft.select_columns(index_range(range.first, range.count, k));
}

void select_outputs(WeightDraft& draft, WeightSpec spec, const Interval& range) {
  const std::int64_t n = spec.n;
  spec.n = range.count;
  validate(spec);
  draft.select_rows(index_range(range.first, range.count, n));
}

Interval range_of(const Shard& shard, std::int64_t extent, std::int64_t unit = 1) {
  require(0 <= shard.rank && shard.rank < shard.ranks && shard.ranks <= kMaxExtent,
          "shard: needs 0 <= rank < ranks <= 2^30, got rank ", shard.rank, " of ", shard.ranks);
  require(1 <= shard.multiple && shard.multiple <= kMaxExtent,
          "shard: the multiple must be 1 to 2^30, got ", shard.multiple);
  const std::int64_t count =
      round_up(ceil_div(extent, shard.ranks), std::lcm(shard.multiple, unit));
  require(count <= kMaxExtent, "shard: a part must be at most 2^30 long, got ", count);
  return {.first = shard.rank * count, .count = count};
}

void require_no_truncation(const Shape& from, const Shape& to) {
  require(std::ranges::equal(from, to, std::less_equal()), "pad: the shape must be at least ", from,
          " along each axis, got ", to);
}

/// The row of a padded tensor that holds a row of the original.
std::int64_t padded_row(std::int64_t row, const Shape& from, const Shape& to) {
  std::int64_t result = 0;
  std::int64_t stride = 1;
  for (std::int64_t axis = std::ssize(from) - 2; axis >= 0; --axis) {
    result += row % from[axis] * stride;
    row /= from[axis];
    stride *= to[axis];
  }
  return result;
}

/// The head-major source of each entry of an axis, which spans `span` consecutive rows.
Indices qkv_sources(std::int64_t outputs, std::int64_t heads, std::int64_t span = 1) {
  require(heads >= 1 && outputs % 3 == 0 && outputs / 3 % heads == 0,
          "reorder_head_major_qkv: the first axis must be 3 x heads x head size, got ", outputs,
          " and ", heads, " heads");
  const std::int64_t part_rows = outputs / 3 * span;
  const std::int64_t head_rows = part_rows / heads;
  Indices sources(3 * part_rows);
  for (std::int64_t row = 0; row < std::ssize(sources); ++row) {
    const std::int64_t head = row % part_rows / head_rows;
    sources[row] = (3 * head + row / part_rows) * head_rows + row % head_rows;
  }
  return sources;
}

}  // namespace

QuantizedWeight pad(const QuantizedWeight& weight, const Shape& shape) {
  require_no_truncation(weight.codes().shape(), shape);
  WeightDraft draft(weight);
  if (shape[1] > weight.in_features()) {
    select_inputs(draft, spec_of(weight), {.count = shape[1]});
  }
  if (shape[0] > weight.out_features()) {
    select_outputs(draft, spec_of(weight), {.count = shape[0]});
  }
  return draft.finish();
}

Tensor pad(const Tensor& tensor, const Shape& shape) {
  require_host_axes(tensor, 1, "pad");
  require_no_truncation(tensor.shape(), shape);
  Tensor result = zero_filled(tensor.dtype(), shape);
  const Tensor plain = with_plain_rows(tensor);
  const Matrix source = as_matrix(plain, "pad");
  const Matrix target = as_matrix(result, "pad");
  const std::int64_t columns = columns_of(tensor);
  const std::int64_t bytes = bytes_of(tensor.dtype(), columns);
  parallel_for({.items = rows_of(tensor), .item_cost = bytes}, [&](std::int64_t row) {
    std::byte* to = target.row(padded_row(row, tensor.shape(), shape));
    std::copy_n(source.row(row), bytes, to);
    if (bit_width(tensor.dtype()) == 4 && columns % 2 == 1) {
      to[bytes - 1] &= std::byte{0x0F};
    }
  });
  return result;
}

QuantizedWeight column_parallel_shard(const QuantizedWeight& weight, const Shard& shard) {
  WeightDraft draft(weight);
  select_outputs(draft, spec_of(weight), range_of(shard, weight.out_features()));
  return draft.finish();
}

QuantizedWeight row_parallel_shard(const QuantizedWeight& weight, const Shard& shard) {
  const WeightSpec spec = spec_of(weight);
  const bool splits_groups = spec.has_group_scales() && !weight.tensors().groups;
  WeightDraft draft(weight);
  select_inputs(draft, spec, range_of(shard, spec.k, splits_groups ? spec.group_size() : 1));
  return draft.finish();
}

QuantizedWeight reorder_head_major_qkv(const QuantizedWeight& weight, std::int64_t heads) {
  return with_rows(weight, qkv_sources(weight.out_features(), heads));
}

Tensor reorder_head_major_qkv(const Tensor& tensor, std::int64_t heads) {
  require_host_axes(tensor, 1, "reorder_head_major_qkv");
  const std::int64_t outputs = tensor.shape().front();
  if (tensor.shape().size() == 1) {
    return take_columns(tensor, qkv_sources(outputs, heads));
  }
  const std::int64_t span = rows_of(tensor) / std::max<std::int64_t>(outputs, 1);
  return reshaped(take_rows(tensor, qkv_sources(outputs, heads, span)), tensor.shape());
}

}  // namespace narrowgauge
