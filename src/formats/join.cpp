#include "formats/join.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/weight_draft.h"

namespace narrowgauge {
namespace {

enum class Order : std::uint8_t { stacked, interleaved };

Tensor merge_rows(const std::vector<Tensor>& parts, Order order) {
  std::int64_t rows = 0;
  for (const Tensor& part : parts) {
    rows += rows_of(part);
  }
  Tensor merged = Tensor::allocate(parts.front().dtype(), {rows, columns_of(parts.front())});
  const Matrix target = as_matrix(merged, "join");
  const std::int64_t step = order == Order::stacked ? 1 : std::ssize(parts);
  std::int64_t first = 0;
  for (const Tensor& part : parts) {
    const Matrix source = as_matrix(part, "join");
    parallel_for({.items = rows_of(part), .item_cost = target.row_bytes}, [&](std::int64_t row) {
      std::copy_n(source.row(row), target.row_bytes, target.row(first + row * step));
    });
    first += order == Order::stacked ? rows_of(part) : 1;
  }
  return merged;
}

bool same_calibration(const WeightTensors& a, const WeightTensors& b) {
  return a.input_scale == b.input_scale && a.input_zero_point == b.input_zero_point;
}

/// Whether stacking the parts leaves every block of rows whole.
bool blocks_line_up(std::span<const QuantizedWeight> parts) {
  const Scheme& scheme = parts.front().scheme();
  if (!scheme.weights || scheme.weights->block.rows == Block::kWhole ||
      scheme.weights->outer_block == kPerTensor) {
    return false;
  }
  std::int64_t first = 0;
  for (const QuantizedWeight& part : parts) {
    if (part.scheme() != scheme || first % scheme.weights->block.rows != 0) {
      return false;
    }
    first += part.out_features();
  }
  return true;
}

QuantizedWeight merge(std::span<const QuantizedWeight> parts, Order order) {
  const std::string obstacle = why_kept_apart(parts);
  require(obstacle.empty(), order == Order::stacked ? "join: " : "interleave: ", obstacle);
  std::vector<WeightDraft> drafts(parts.begin(), parts.end());
  if (order == Order::interleaved || !blocks_line_up(parts)) {
    std::ranges::for_each(drafts, &WeightDraft::widen_to_rows);
  }

  const auto merged_rows = [&](const auto& tensor_in) {
    std::vector<Tensor> tensors;
    tensors.reserve(drafts.size());
    for (const WeightDraft& draft : drafts) {
      tensors.push_back(tensor_in(draft.tensors));
    }
    return merge_rows(tensors, order);
  };
  WeightDraft merged = drafts.front();
  merged.tensors.codes = merged_rows([](const WeightTensors& part) { return part.codes; });
  for (const auto side :
       {&WeightTensors::scales, &WeightTensors::zeros, &WeightTensors::outer_scales}) {
    if (merged.tensors.*side) {
      merged.tensors.*side =
          merged_rows([&](const WeightTensors& part) { return (part.*side).value(); });
    }
  }
  // Weight-only parts may differ in a calibration that they ignore. None then holds for the whole.
  for (const QuantizedWeight& part : parts) {
    if (!same_calibration(part.tensors(), parts.front().tensors())) {
      merged.tensors.input_scale.reset();
      merged.tensors.input_zero_point = 0;
    }
  }
  return merged.finish();
}

bool same_vector(const std::optional<Tensor>& a, const std::optional<Tensor>& b) {
  if (!a || !b) {
    return !a && !b;
  }
  return a->dtype() == b->dtype() && std::ranges::equal(bytes_in(*a), bytes_in(*b));
}

std::string describe_format(const QuantizedWeight& weight) {
  return concat(weight.scheme().name(), " ", weight.codes().dtype(), " ", weight.codes().shape());
}

std::string describe_calibration(const WeightTensors& tensors) {
  return tensors.input_scale ? concat(*tensors.input_scale, " at ", tensors.input_zero_point)
                             : "none";
}

std::string disagreement(const QuantizedWeight& first, const QuantizedWeight& other) {
  const WeightTensors& a = first.tensors();
  const WeightTensors& b = other.tensors();
  if (with_row_scales(first.scheme()) != with_row_scales(other.scheme()) ||
      a.codes.dtype() != b.codes.dtype() || first.in_features() != other.in_features()) {
    return concat("scheme, type and K, got ", describe_format(first), " and ",
                  describe_format(other));
  }
  if (!same_vector(a.groups, b.groups) ||
      (a.scales && b.scales && columns_of(*a.scales) != columns_of(*b.scales))) {
    return "their groups (act-order)";
  }
  if (!same_vector(a.input_multipliers, b.input_multipliers)) {
    return "their input multipliers";
  }
  if (first.scheme().activations && !same_calibration(a, b)) {
    return concat("their input scale and zero point, got ", describe_calibration(a), " and ",
                  describe_calibration(b));
  }
  return "";
}

}  // namespace

std::string why_kept_apart(std::span<const QuantizedWeight> parts) {
  for (std::size_t part = 1; part < parts.size(); ++part) {
    const std::string subject = disagreement(parts.front(), parts[part]);
    if (!subject.empty()) {
      return concat("parts 0 and ", part, " must agree in ", subject);
    }
  }
  return "";
}

QuantizedWeight join(std::span<const QuantizedWeight> parts) {
  require(!parts.empty(), "join: needs at least one weight");
  return parts.size() == 1 ? parts.front() : merge(parts, Order::stacked);
}

QuantizedWeight interleave(const QuantizedWeight& gate, const QuantizedWeight& up) {
  require(gate.out_features() == up.out_features(),
          "interleave: gate and up must have the same N, got ", gate.out_features(), " and ",
          up.out_features());
  return merge(std::array{gate, up}, Order::interleaved);
}

}  // namespace narrowgauge
