#pragma once

#include <string>
#include <vector>

#include "checkpoint/regex.h"

namespace narrowgauge {

/// A user's name for some modules: consecutive whole parts of their paths, with the shell's
/// wildcards, or `re:` and a regular expression that matches from the start.
class NamePattern {
 public:
  explicit NamePattern(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] bool matches(const std::string& module) const;

  /// Whether it also ends with the module's own name, and so is meant for no other kind.
  [[nodiscard]] bool singles_out(const std::string& module) const;

 private:
  std::string text_;
  std::vector<Regex> forms_;
};

}  // namespace narrowgauge
