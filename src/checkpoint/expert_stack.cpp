#include "checkpoint/expert_stack.h"

#include "checkpoint/tensor_files.h"
#include "core/check.h"

namespace narrowgauge {

std::string stack_suffix(std::string_view suffix) {
  constexpr std::string_view kWeight = ".weight";
  if (suffix.starts_with(kWeight)) {
    return std::string(suffix.substr(kWeight.size()));
  }
  return suffix.starts_with('.') ? concat('_', suffix.substr(1)) : std::string(suffix);
}

StoredTensor part_of(const StoredTensor& stack, const StackPlace& place) {
  if (stack.shape.empty() || stack.shape.front() != place.experts) {
    throw CheckpointError(concat(locate(stack), " has shape ", stack.shape,
                                 ", but its first axis must count the ", place.experts,
                                 " experts"));
  }
  const std::int64_t bytes = std::ssize(stack.bytes) / place.experts;
  StoredTensor part = stack;
  part.shape.erase(part.shape.begin());
  part.bytes = stack.bytes.substr(place.expert * bytes, bytes);
  part.expert = place.expert;
  return part;
}

}  // namespace narrowgauge
