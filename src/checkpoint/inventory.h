#pragma once

#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

// All that a checkpoint holds, sorted without any knowledge of its architecture.
namespace narrowgauge {

/// A quantized module, or a stack of them.
struct QuantizedModule {
  std::string name;
  /// One for each expert of a stack.
  std::vector<StoredWeight> weights = {};
  bool is_stack = false;
  /// Whether a float checkpoint has this stack as `[experts, K, N]`.
  bool is_transposed_stack = false;

  /// The tensor that a float checkpoint has in its place.
  [[nodiscard]] std::string float_name() const { return is_stack ? name : name + ".weight"; }
};

struct Inventory {
  std::vector<QuantizedModule> modules = {};
  /// All that is part of none of those, less the scales of the KV cache.
  std::vector<const StoredTensor*> others = {};
  std::set<std::string> warnings = {};
};

/// Throws `CheckpointError` for tensors that look like codes, but that no reader takes. Nothing is
/// read yet, so the result must not outlive the checkpoint. See `WeightRequest` for `weight_only`.
[[nodiscard]] Inventory take_inventory(const Checkpoint& checkpoint, bool weight_only);

}  // namespace narrowgauge
