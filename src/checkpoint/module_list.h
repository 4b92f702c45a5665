#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/regex.h"

namespace narrowgauge {

/// Each producer has its own way to name modules.
enum class NameSyntax : std::uint8_t {
  exact,
  /// The module, or one of its parents.
  parent,
  /// The module, or its last parts.
  ending,
  substring,
  /// The shell's wildcards, for the module or a parent. Without any, a substring.
  wildcard,
  /// Python's, anchored at the start.
  regex,
};

/// Entries of a config that each name some modules.
class ModuleList {
 public:
  static constexpr std::size_t kMaxEntries = 200'000;

  /// `origin` is where the config has them, for messages.
  explicit ModuleList(Json origin) : origin_(std::move(origin)) {}

  /// The strings of a list, which may be absent.
  ModuleList(const Json& list, NameSyntax syntax);

  void add(std::string_view entry, NameSyntax syntax);

  /// The number of the first entry that names the module.
  [[nodiscard]] std::optional<std::size_t> find(const std::string& module) const;
  [[nodiscard]] bool contains(const std::string& module) const { return find(module).has_value(); }

  [[nodiscard]] const std::vector<std::string>& entries() const { return entries_; }

 private:
  struct Search {
    std::size_t entry = 0;
    /// None for a substring.
    std::optional<Regex> regex = {};
  };

  void add_regex(const Regex& regex);
  [[noreturn]] void reject(std::string_view entry, std::string_view cause) const;

  Json origin_;
  std::vector<std::string> entries_;
  // Lists of these can be as long as the model has modules, so they are not searched.
  std::map<std::string, std::size_t, std::less<>> exact_;
  std::map<std::string, std::size_t, std::less<>> parents_;
  std::map<std::string, std::size_t, std::less<>> endings_;
  std::vector<Search> searches_;
  std::int64_t regex_steps_ = 0;
};

}  // namespace narrowgauge
