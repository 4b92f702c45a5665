#include "checkpoint/writers/compressed_tensors_targets.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "checkpoint/expert_names.h"
#include "core/check.h"

namespace narrowgauge::compressed_tensors {
namespace {

/// What precedes a module's name depends on the class that saves or loads it.
constexpr auto kRoots =
    std::to_array<std::string_view>({"model.", "language_model.", "transformer."});
constexpr std::string_view kAnyRoot = R"(((model|language_model|transformer)\.)*)";

std::string_view without_root(std::string_view module) {
  const auto* root = std::ranges::find_if(
      kRoots, [module](std::string_view each) { return module.starts_with(each); });
  return root == kRoots.end() ? module : without_root(module.substr(root->size()));
}

bool is_in_decoder(std::string_view module) {
  const std::string_view name = without_root(module);
  return name.starts_with("layers.") || name.starts_with("h.") || name == "lm_head";
}

std::string escaped(std::string_view text) {
  std::string pattern;
  for (const char letter : text) {
    if (std::string_view(R"(\.^$*+?()[]{}|)").find(letter) != std::string_view::npos) {
      pattern += '\\';
    }
    pattern += letter;
  }
  return pattern;
}

bool has_usual_root(std::string_view module) {
  return module.starts_with("model.layers.") || module.starts_with("transformer.h.") ||
         module == "lm_head";
}

std::string pattern_starting(std::string_view start) {
  return has_usual_root(start) ? "re:" + escaped(start)
                               : concat("re:", kAnyRoot, escaped(without_root(start)));
}

std::string own_entry(const std::string& module) {
  return has_usual_root(module) && !is_expert(module) ? module : pattern_starting(module) + '$';
}

/// One that covers the module's like too: the same module of every expert in its block, or all of a
/// vision tower, whose inner names change between versions.
std::string shared_entry(const std::string& module) {
  if (!is_in_decoder(module)) {
    const std::string_view name = without_root(module);
    return pattern_starting(name.substr(0, name.find('.'))) + R"((\.|$))";
  }
  if (!is_expert(module)) {
    return own_entry(module);
  }
  const std::size_t number = experts_of(module).size() + 1;
  const std::string parent = pattern_starting(module.substr(0, number));
  const std::size_t leaf = module.find('.', number);
  const bool is_stack = leaf == std::string::npos;
  return is_stack ? parent : concat(parent, R"(\d+)", escaped(module.substr(leaf)), '$');
}

}  // namespace

std::vector<std::string> entries_for(const std::set<std::string>& modules,
                                     const std::set<std::string>& all) {
  std::set<std::string> too_wide;
  for (const std::string& other : all) {
    if (!modules.contains(other)) {
      too_wide.insert(shared_entry(other));
    }
  }
  std::set<std::string> entries;
  for (const std::string& module : modules) {
    const std::string shared = shared_entry(module);
    entries.insert(too_wide.contains(shared) ? own_entry(module) : shared);
  }
  return {entries.begin(), entries.end()};
}

}  // namespace narrowgauge::compressed_tensors
