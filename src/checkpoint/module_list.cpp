#include "checkpoint/module_list.h"

#include <algorithm>

#include "checkpoint/json_document.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

/// Of all the patterns of a list: their size, and the work of trying one module against them.
constexpr std::int64_t kMaxSteps = 2'000'000;
constexpr std::int64_t kMatchBudget = 5'000'000;

}  // namespace

ModuleList::ModuleList(const Json& list, NameSyntax syntax) : origin_(list) {
  if (list.present()) {
    for (const Json& entry : list.items(kMaxEntries)) {
      add(entry.text(), syntax);
    }
  }
}

void ModuleList::add(std::string_view entry, NameSyntax syntax) {
  const bool has_wildcards = entry.find_first_of("*?[") != std::string_view::npos;
  try {
    if (syntax == NameSyntax::exact || syntax == NameSyntax::parent) {
      (syntax == NameSyntax::exact ? exact_ : parents_).emplace(entry, entries_.size());
    } else if (syntax == NameSyntax::ending) {
      endings_.emplace(entry, entries_.size());
    } else if (syntax == NameSyntax::regex) {
      add_regex(Regex(entry));
    } else if (syntax == NameSyntax::wildcard && has_wildcards) {
      add_regex(Regex::wildcard(entry));
      add_regex(Regex::wildcard(concat(entry, ".*")));
    } else {
      searches_.push_back({.entry = entries_.size()});
    }
  } catch (const InvalidArgument& error) {
    reject(entry, error.what());
  }
  entries_.emplace_back(entry);
}

void ModuleList::add_regex(const Regex& regex) {
  regex_steps_ += regex.size();
  require(regex_steps_ <= kMaxSteps, "with those before it, it takes more than ", kMaxSteps,
          " steps");
  searches_.push_back({.entry = entries_.size(), .regex = regex});
}

std::optional<std::size_t> ModuleList::find(const std::string& module) const {
  std::size_t first = entries_.size();
  const auto look_up = [&first](const auto& names, std::string_view name) {
    if (const auto found = names.find(name); found != names.end()) {
      first = std::min(first, found->second);
    }
  };
  const std::string_view path = module;
  look_up(exact_, path);
  for (std::size_t end = 0; end <= path.size(); ++end) {
    if (end == path.size() || path[end] == '.') {
      look_up(parents_, path.substr(0, end));
    }
    if (end == 0 || path[end - 1] == '.') {
      look_up(endings_, path.substr(end));
    }
  }

  std::int64_t budget = kMatchBudget;
  for (const Search& search : searches_) {
    const std::string& entry = entries_[search.entry];
    try {
      if (search.entry < first && (search.regex ? search.regex->matches(module, budget)
                                                : module.find(entry) != std::string::npos)) {
        return search.entry;
      }
    } catch (const InvalidArgument& error) {
      reject(entry, error.what());
    }
  }
  return first < entries_.size() ? std::optional(first) : std::nullopt;
}

void ModuleList::reject(std::string_view entry, std::string_view cause) const {
  constexpr std::size_t kMaxQuoted = 80;
  origin_.reject(concat("hold patterns that can be matched (\"", shortened(entry, kMaxQuoted),
                        "\" cannot: ", cause, ')'));
}

}  // namespace narrowgauge
