#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

// From the text of a JSON file to the tree that `Json` reads.
namespace narrowgauge {

struct JsonDocument {
  std::string file;
  nlohmann::json root = {};
  /// Each object's keys as they were written. The tree sorts them, to find them quickly.
  std::unordered_map<const nlohmann::json::object_t*, std::vector<std::string>> key_orders = {};
};

/// Throws `CheckpointError` for bad syntax, a repeated key, and text past the limits of `Json`.
[[nodiscard]] JsonDocument parse_document(std::string_view text, std::string file);

/// The first `most` bytes, and an ellipsis if there are more.
[[nodiscard]] std::string shortened(std::string_view text, std::size_t most);

/// Short and on one line, so fit for a message.
[[nodiscard]] std::string quotable(std::string_view text);

}  // namespace narrowgauge
