#include "quantize/name_pattern.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::string_view kRegexMark = "re:";
constexpr std::int64_t kStepsForOneName = 5'000'000;

std::vector<Regex> forms_of(const std::string& text) {
  if (text.starts_with(kRegexMark)) {
    return {Regex(text.substr(kRegexMark.size()))};
  }
  return {Regex::wildcard(text), Regex::wildcard("*." + text), Regex::wildcard(text + ".*"),
          Regex::wildcard("*." + text + ".*")};
}

}  // namespace

NamePattern::NamePattern(std::string text) : text_(std::move(text)) {
  try {
    forms_ = forms_of(text_);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(concat("quantize: the pattern \"", text_, "\" is bad: ", error.what()));
  }
}

bool NamePattern::matches(const std::string& module) const {
  std::int64_t budget = kStepsForOneName;
  return std::ranges::any_of(forms_,
                             [&](const Regex& form) { return form.matches(module, budget); });
}

bool NamePattern::singles_out(const std::string& module) const {
  const std::string own_name = module.substr(module.rfind('.') + 1);
  return (text_.ends_with(own_name) || text_.ends_with(own_name + '$')) && matches(module);
}

}  // namespace narrowgauge
