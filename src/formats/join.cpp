#include "formats/join.h"

#include <algorithm>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/weight_spec.h"

namespace narrowgauge {
namespace {

/// Row i of `weight` becomes row `first + i * step` of the merged weight.
struct Placement {
  const QuantizedWeight* weight = nullptr;
  std::int64_t first = 0;
  std::int64_t step = 1;
};

void place_rows(const Tensor& part, const Tensor& merged, const Placement& placement) {
  const Matrix source = as_matrix(part, "join");
  const Matrix target = as_matrix(merged, "join");
  parallel_for({.items = rows_of(part), .item_cost = target.row_bytes}, [&](std::int64_t row) {
    std::copy_n(source.row(row), target.row_bytes,
                target.row(placement.first + row * placement.step));
  });
}

std::string describe(const WeightSpec& spec) {
  return concat(spec.scheme.name(), " ", spec.element, " ", Shape{spec.n, spec.k});
}

QuantizedWeight merge(const std::vector<Placement>& placements) {
  const WeightSpec first = spec_of(*placements.front().weight);
  WeightSpec spec = first;
  spec.n = 0;
  for (const Placement& placement : placements) {
    const WeightSpec part = spec_of(*placement.weight);
    require(part.scheme == first.scheme && part.element == first.element && part.k == first.k,
            "join: the parts must agree in scheme, type and K, got ", describe(first), " and ",
            describe(part));
    spec.n += part.n;
  }

  // Left uninitialised, so that the pages are first touched in parallel.
  WeightTensors merged = {.codes = Tensor::allocate(spec.element, {spec.n, spec.k})};
  if (spec.scheme.weights) {
    merged.scales = Tensor::allocate(spec.scheme.weights->scale_type, scale_shape(spec));
  }
  for (const Placement& placement : placements) {
    place_rows(placement.weight->codes(), merged.codes, placement);
    if (const std::optional<Tensor>& scales = placement.weight->scales(); scales && merged.scales) {
      place_rows(*scales, *merged.scales, placement);
    }
  }
  return {spec.scheme, merged};
}

}  // namespace

QuantizedWeight join(std::span<const QuantizedWeight> parts) {
  require(!parts.empty(), "join: needs at least one weight");
  if (parts.size() == 1) {
    return parts.front();
  }
  std::vector<Placement> placements;
  std::int64_t first = 0;
  for (const QuantizedWeight& part : parts) {
    placements.push_back({.weight = &part, .first = first});
    first += part.out_features();
  }
  return merge(placements);
}

QuantizedWeight interleave(const QuantizedWeight& gate, const QuantizedWeight& up) {
  require(gate.out_features() == up.out_features(),
          "interleave: gate and up must have the same N, got ", gate.out_features(), " and ",
          up.out_features());
  return merge({{.weight = &gate, .first = 0, .step = 2}, {.weight = &up, .first = 1, .step = 2}});
}

}  // namespace narrowgauge
