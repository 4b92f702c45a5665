#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/stored_weight.h"
#include "formats/selection.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// What one rank has of a module: some of its outputs, or some of its inputs.
struct ModuleShare {
  /// Several, if the module holds q, k and v, or a gate and up.
  std::vector<Interval> outputs;
  Interval inputs;
  /// Those who have the rest, unless the module is whole.
  std::shared_ptr<Collectives> ranks = {};
  bool splits_inputs = false;

  [[nodiscard]] static ModuleShare whole(const WeightSpec& spec) {
    return {.outputs = {{.count = spec.n}}, .inputs = {.count = spec.k}};
  }

  [[nodiscard]] std::int64_t output_count() const;
  [[nodiscard]] Indices output_indices() const;
};

/// How a module is to run.
struct ModuleTarget {
  /// Of the product that it becomes a part of.
  WeightSpec spec;
  /// Whether the module is quantized and used as stored, rather than rounded to `spec`.
  bool keeps_codes = false;
  /// Where the ranks' exchanges take place.
  Device device = Device::cpu();
};

/// Rounds rows of a weight to a scheme, or to a float type if the scheme leaves weights
/// unquantized.
[[nodiscard]] QuantizedWeight rounded(const StoredWeight& weight, const QuantizedWeight& rows,
                                      const WeightSpec& spec);

/// That part of what one process makes of the module. If rounding gives it scales that reach into
/// the others' shares, all the ranks must call this together, to tell each other their extremes.
[[nodiscard]] QuantizedWeight read_share(const StoredWeight& module, const ModuleShare& share,
                                         const ModuleTarget& target);

}  // namespace narrowgauge
