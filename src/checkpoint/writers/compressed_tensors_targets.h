#pragma once

#include <set>
#include <string>
#include <vector>

// Naming modules in a config, so that each engine finds them under its own names.
namespace narrowgauge::compressed_tensors {

/// Entries for `targets` or `ignore` that match these modules, and no other of `all`.
[[nodiscard]] std::vector<std::string> entries_for(const std::set<std::string>& modules,
                                                   const std::set<std::string>& all);

}  // namespace narrowgauge::compressed_tensors
