#include "checkpoint/weight_share.h"

#include <algorithm>

#include "core/check.h"
#include "formats/join.h"
#include "formats/weight_draft.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

void check(const WeightSpec& spec, const WeightShare& share, std::string_view name) {
  const auto is_row = [&](std::int64_t row) { return kPadding <= row && row < spec.n; };
  require(!share.rows.empty() && std::ranges::all_of(share.rows, is_row), name,
          ": a share needs at least one row, and none beyond the weight's ", spec.n);
  const Interval& inputs = share.inputs;
  require(0 <= inputs.first && 1 <= inputs.count && inputs.count <= spec.k - inputs.first, name,
          ": a share of ", inputs.count, " inputs from ", inputs.first,
          " on does not lie within the weight's ", spec.k);

  const std::optional<Quantization>& activations = spec.scheme.activations;
  if (activations && activations->block.columns != Block::kWhole) {
    const std::int64_t block = activations->block.columns;
    require(inputs.widened(block, spec.k) == inputs, name, ": its ", spec.k,
            " inputs cannot be split into shares of ", inputs.count,
            ", as activations are quantized in blocks of ", block,
            "; use fewer ranks, or leave the activations unquantized (weight_only)");
  }
}

/// The least run that holds the rows, and at least one.
Interval span_of(Indices rows) {
  std::erase(rows, kPadding);
  if (rows.empty()) {
    return {.count = 1};
  }
  const auto [first, last] = std::ranges::minmax(rows);
  return {.first = first, .count = last + 1 - first};
}

}  // namespace

QuantizedWeight read_share(const StoredWeight& weight, const WeightShare& share,
                           std::string_view name) {
  check(weight.spec, share, name);
  const Interval outputs = span_of(share.rows);
  Indices rows = share.rows;
  for (std::int64_t& row : rows) {
    row = row == kPadding ? kPadding : row - outputs.first;
  }
  WeightDraft draft(weight.read_part({.outputs = outputs, .inputs = share.inputs}));
  draft.select_rows(rows);
  if (!draft.tensors.input_scale) {
    // The engine's rows are of many requests, and those that pad a CUDA graph hold any bits.
    draft.scheme = expert_scheme(draft.scheme);
  }
  return draft.finish();
}

std::vector<QuantizedWeight> join_neighbours(std::span<const QuantizedWeight> parts) {
  std::vector<QuantizedWeight> products;
  while (!parts.empty()) {
    std::size_t count = 1;
    while (count < parts.size() && why_kept_apart(parts.first(count + 1)).empty()) {
      ++count;
    }
    products.push_back(join(parts.first(count)));
    parts = parts.subspan(count);
  }
  return products;
}

}  // namespace narrowgauge
