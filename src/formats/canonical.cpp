#include "formats/canonical.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/row_decoder.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kSmallestGroup = 32;

/// The zero point under which int4 codes count from 0 to 15.
constexpr float kUnsignedZero = -8;

/// Act-order columns, arranged in groups of one size.
struct GroupOrder {
  Indices columns;
  /// The original group of each new one.
  Indices groups;
  std::int64_t group_size = 0;
};

/// Whether all groups but the last are full, and that one neither empty nor overfull.
bool are_even(const std::vector<Indices>& members, std::int64_t size) {
  const auto is_full = [&](const Indices& group) { return std::ssize(group) == size; };
  return std::all_of(members.begin(), members.end() - 1, is_full) && !members.back().empty() &&
         std::ssize(members.back()) <= size;
}

GroupOrder sort_by_group(const Indices& groups, std::int64_t count, std::int64_t group_size) {
  std::vector<Indices> members(count);
  for (std::int64_t column = 0; column < std::ssize(groups); ++column) {
    members[groups[column]].push_back(column);
  }
  if (!are_even(members, group_size)) {
    group_size = 0;
    for (Indices& group : members) {
      group.resize(round_up(std::ssize(group), kSmallestGroup), kPadding);
      group_size = std::gcd(group_size, std::ssize(group));
    }
  }
  GroupOrder order = {.columns = {}, .groups = {}, .group_size = group_size};
  for (std::int64_t group = 0; group < count; ++group) {
    order.columns.insert(order.columns.end(), members[group].begin(), members[group].end());
    order.groups.insert(order.groups.end(), ceil_div(std::ssize(members[group]), group_size),
                        group);
  }
  return order;
}

/// Returns the column order, if anything moved.
std::optional<Tensor> put_in_group_order(WeightDraft& draft, const Tensor& groups) {
  std::int64_t& group_size = draft.scheme.weights.value().block.columns;
  const std::int64_t k = groups.elements();
  const std::int64_t count = columns_of(draft.tensors.scales.value());
  const GroupOrder order = sort_by_group(indices_in(groups), count, group_size);
  group_size = order.group_size;
  draft.select_groups(order.groups);
  if (order.columns == index_range(0, k, k)) {
    return std::nullopt;
  }
  draft.select_columns(order.columns);
  return index_tensor(order.columns);
}

/// Makes a channel's scale and outer scale one fp32 number.
void fold_channel_scales(WeightTensors& tensors) {
  if (tensors.scales && (tensors.scales->dtype() != DType::f32 || tensors.outer_scales)) {
    tensors.scales = convert(*tensors.scales, DType::f32);
  }
  if (tensors.scales && tensors.outer_scales) {
    const Matrix products = as_matrix(*tensors.scales, "weight: the scales");
    const Matrix outer = as_matrix(*tensors.outer_scales, "weight: the outer scales");
    for (std::int64_t row = 0; row < rows_of(tensors.codes); ++row) {
      *products.row<float>(row) *= *outer.row<float>(row);
    }
    tensors.outer_scales.reset();
  }
}

/// QServe's form: code x scale + offset = unsigned code x scale + channel offset. Returns those.
Tensor split_off_offsets(WeightTensors& tensors) {
  Tensor offsets = convert(tensors.zeros.value(), DType::f32);
  tensors.zeros = Tensor::allocate(DType::i8, offsets.shape());
  for (std::int64_t row = 0; row < rows_of(offsets); ++row) {
    const float scale = load_row(tensors.scales.value(), row).front();
    const float outer = tensors.outer_scales ? load_row(*tensors.outer_scales, row).front() : 1;
    float& offset = static_cast<float*>(offsets.data())[row];
    offset = (offset + kUnsignedZero * scale) * outer;
    store_row(*tensors.zeros, row, {&kUnsignedZero, 1});
  }
  return offsets;
}

Tensor integer_sums(const QuantizedWeight& weight) {
  const RowDecoder decoder(weight.scheme().weights.value(), weight.tensors());
  Indices sums(weight.out_features());
  parallel_for({.items = weight.out_features(), .item_cost = weight.in_features()},
               [&](std::int64_t row) {
                 std::int32_t sum = 0;
                 for (const float value : decoder.integers(row)) {
                   sum += static_cast<std::int32_t>(value);
                 }
                 sums[row] = sum;
               });
  return index_tensor(sums);
}

/// A copy of `original`, unless the canonical weight has the same values.
std::optional<Tensor> copy_if_lost(const std::optional<Tensor>& original,
                                   const std::optional<Tensor>& kept) {
  if (!original) {
    return std::nullopt;
  }
  if (kept && kept->dtype() == original->dtype() && kept->shape() == original->shape()) {
    const Matrix a = as_matrix(*original, "weight");
    const Matrix b = as_matrix(*kept, "weight");
    const std::int64_t bytes = bytes_of(kept->dtype(), columns_of(*kept));
    bool same = true;
    for (std::int64_t row = 0; same && row < rows_of(*kept); ++row) {
      same = std::equal(a.row(row), a.row(row) + bytes, b.row(row));
    }
    if (same) {
      return std::nullopt;
    }
  }
  return convert(*original, original->dtype());
}

bool may_have_wide_scales(const WeightSpec& spec) {
  return spec.has_group_scales() && spec.token_group_columns() != 0 &&
         !spec.scheme.weights->outer_block;
}

bool has_wide_scales(const Tensor& row_scales) {
  const Matrix scales = as_matrix(row_scales, "weight: the scales");
  const std::int64_t bytes = bytes_of(row_scales.dtype(), columns_of(row_scales));
  for (std::int64_t row = 0; row < rows_of(row_scales); ++row) {
    const std::byte* first = scales.row(row / kWideScaleChannels * kWideScaleChannels + row % 2);
    if (!std::equal(first, first + bytes, scales.row(row))) {
      return false;
    }
  }
  return true;
}

}  // namespace

WeightSpec CanonicalWeight::spec() const {
  WeightSpec result = spec_of(weight);
  result.has_channel_offsets = remainder.channel_offsets.has_value();
  result.has_wide_scales = may_have_wide_scales(result) && has_wide_scales(weight.scales().value());
  return result;
}

WeightSpec canonical(const WeightSpec& spec) {
  WeightSpec result = spec;
  result.scheme = with_row_scales(spec.scheme);
  result.has_wide_scales |=
      may_have_wide_scales(spec) && spec.scheme.weights->block.rows % kWideScaleChannels == 0;
  if (!result.scheme.weights || spec.has_group_scales()) {
    return result;
  }
  Quantization& format = *result.scheme.weights;
  if (format.zero_points == ZeroPoints::offset && spec.code_operand() == DType::i8) {
    format.zero_points = ZeroPoints::integer;
    result.has_channel_offsets = true;
  }
  if (format.zero_points == ZeroPoints::offset) {
    format.block.columns = round_up(spec.k, kSmallestGroup);
  } else {
    format.scale_type = DType::f32;
    format.outer_block.reset();
  }
  return result;
}

CanonicalWeight canonical(const QuantizedWeight& weight) {
  const WeightTensors& original = weight.tensors();
  WeightRemainder remainder = {.spec = spec_of(weight),
                               .input_multipliers = copy_if_lost(original.input_multipliers, {}),
                               .input_scale = original.input_scale,
                               .input_zero_point = original.input_zero_point,
                               .groups = copy_if_lost(original.groups, {})};
  WeightDraft draft(weight);
  draft.tensors = {.codes = original.codes,
                   .scales = original.scales,
                   .zeros = original.zeros,
                   .outer_scales = original.outer_scales};
  draft.widen_to_rows();

  const WeightSpec target = canonical(remainder.spec);
  draft.scheme = target.scheme;
  if (target.has_channel_offsets) {
    remainder.channel_offsets = split_off_offsets(draft.tensors);
  }
  if (!target.has_group_scales()) {
    fold_channel_scales(draft.tensors);
  } else if (original.groups) {
    remainder.column_order = put_in_group_order(draft, *original.groups);
  }
  const QuantizedWeight result = draft.finish();

  remainder.scales = copy_if_lost(original.scales, draft.tensors.scales);
  remainder.zeros = copy_if_lost(original.zeros, draft.tensors.zeros);
  remainder.outer_scales = copy_if_lost(original.outer_scales, draft.tensors.outer_scales);
  if (target.scheme.activations && target.scheme.activations->zero_points != ZeroPoints::none) {
    remainder.weight_sums = integer_sums(result);
  }
  return {.weight = result, .remainder = remainder};
}

QuantizedWeight restore(const QuantizedWeight& weight, const WeightRemainder& remainder) {
  // Copies, so that writing to the result cannot reach the remainder.
  const auto own = [](const std::optional<Tensor>& lost, const std::optional<Tensor>& kept = {}) {
    return lost ? convert(*lost, lost->dtype()) : kept;
  };
  const WeightTensors& kept = weight.tensors();
  WeightTensors tensors = {.codes = kept.codes,
                           .scales = own(remainder.scales, kept.scales),
                           .zeros = own(remainder.zeros, kept.zeros),
                           .outer_scales = own(remainder.outer_scales, kept.outer_scales),
                           .groups = own(remainder.groups),
                           .input_multipliers = own(remainder.input_multipliers),
                           .input_scale = remainder.input_scale,
                           .input_zero_point = remainder.input_zero_point};
  if (remainder.column_order) {
    const Indices order = indices_in(*remainder.column_order);
    tensors.codes = take_columns(kept.codes, inverse_of(order, remainder.spec.k));
  }
  return {remainder.spec.scheme, tensors};
}

}  // namespace narrowgauge
