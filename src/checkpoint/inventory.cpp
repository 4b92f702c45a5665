#include "checkpoint/inventory.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/check.h"

namespace narrowgauge {
namespace {

QuantizedModule quantized_module(const Checkpoint& checkpoint, const std::string& name,
                                 bool weight_only) {
  const std::optional<std::int64_t> experts = checkpoint.experts_in(name);
  if (!experts) {
    return {.name = name,
            .weights = {checkpoint.weight({.module = name, .weight_only = weight_only})}};
  }
  // Codes under the stack's own name lie as its floats would. gpt-oss's blocks lie the other way.
  QuantizedModule stack = {
      .name = name, .is_stack = true, .is_transposed_stack = !checkpoint.contains(name)};
  for (std::int64_t expert = 0; expert < *experts; ++expert) {
    const StackPlace place = {.expert = expert, .experts = *experts};
    stack.weights.push_back(
        checkpoint.weight({.module = name, .weight_only = weight_only, .place = place}));
  }
  return stack;
}

/// Without floats, a matrix of a plain checkpoint is a mask, positions, or unused zero points.
void refuse_unread_codes(const StoredTensor& stored) {
  constexpr auto kOtherTypes =
      std::to_array<std::string_view>({"F16", "BF16", "F32", "F64", "C64", "I64", "BOOL"});
  const bool could_be_codes =
      stored.shape.size() >= 2 && std::ranges::count(kOtherTypes, stored.type_name) == 0;
  const bool is_buffer = stored.name.ends_with("bias") || stored.name.ends_with("mask") ||
                         stored.name.ends_with("_ids") || stored.name.ends_with("_zero_point");
  require<CheckpointError>(!could_be_codes || is_buffer, locate(stored), " is ", stored.type_name,
                           ' ', stored.shape,
                           ", so it seems quantized, but not in a way that the config declares");
}

}  // namespace

Inventory take_inventory(const Checkpoint& checkpoint, bool weight_only) {
  Inventory inventory;
  std::set<std::string> used;
  for (const std::string& name : checkpoint.quantized_modules()) {
    QuantizedModule module = quantized_module(checkpoint, name, weight_only);
    const StoredWeight& weight = module.weights.front();
    const std::string floats = module.float_name();
    require<CheckpointError>(
        !checkpoint.contains(floats) || std::ranges::count(weight.tensors, floats) > 0,
        checkpoint.locate(floats), " is a second weight for a module that is quantized");
    used.insert(weight.tensors.begin(), weight.tensors.end());
    inventory.warnings.insert(weight.warnings.begin(), weight.warnings.end());
    inventory.modules.push_back(std::move(module));
  }
  for (const auto& [name, stored] : checkpoint.files().all()) {
    if (!used.contains(name) && !is_cache_scale(name)) {
      refuse_unread_codes(stored);
      inventory.others.push_back(&stored);
    }
  }
  return inventory;
}

}  // namespace narrowgauge
