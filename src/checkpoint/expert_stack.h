#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "checkpoint/safetensors.h"

// A stack holds one module of all a layer's experts, in tensors whose first axis counts them. An
// expert's parts of those are read as the tensors of a module of its own.
namespace narrowgauge {

struct StackPlace {
  std::int64_t expert = 0;
  std::int64_t experts = 1;
};

/// What follows a stack's name, where `suffix` follows a module's: nothing for ".weight",
/// "_scale_inv" for ".weight_scale_inv", and "_bias" for ".bias".
[[nodiscard]] std::string stack_suffix(std::string_view suffix);

/// Throws unless the tensor has a part for each expert.
[[nodiscard]] StoredTensor part_of(const StoredTensor& stack, const StackPlace& place);

}  // namespace narrowgauge
