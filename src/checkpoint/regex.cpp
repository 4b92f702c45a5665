#include "checkpoint/regex.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "core/check.h"

namespace narrowgauge {
namespace {

using Step = Regex::Step;
using Kind = Step::Kind;
using Bytes = std::bitset<256>;
/// Jumps are relative, so that a run of steps can be moved and copied.
using Steps = std::vector<Step>;

Bytes bytes_between(unsigned char first, unsigned char last) {
  Bytes bytes;
  for (int byte = first; byte <= last; ++byte) {
    bytes.set(byte);
  }
  return bytes;
}

Bytes only(char byte) {
  return bytes_between(byte, byte);
}

const Bytes kDigits = bytes_between('0', '9');
const Bytes kLetters = bytes_between('a', 'z') | bytes_between('A', 'Z');
const Bytes kWordBytes = kDigits | kLetters | only('_');
const Bytes kSpaces = bytes_between('\t', '\r') | only(' ');

bool holds(const Bytes& bytes, char byte) {
  return bytes[static_cast<unsigned char>(byte)];
}

Step jump(Kind kind, std::int64_t distance) {
  return {.kind = kind, .distance = static_cast<std::int32_t>(distance)};
}

void append(Steps& steps, const Steps& more) {
  require(std::ssize(steps) + std::ssize(more) <= Regex::kMaxSteps, "it takes more than ",
          Regex::kMaxSteps, " steps");
  steps.insert(steps.end(), more.begin(), more.end());
}

struct Repeat {
  std::int64_t least = 0;
  /// None for no limit.
  std::optional<std::int64_t> most = {};
};

Steps repeated(const Steps& body, const Repeat& repeat) {
  const std::int64_t size = std::ssize(body);
  Steps steps;
  if (size == 0) {
    return steps;
  }
  for (std::int64_t copy = 0; copy < repeat.most.value_or(repeat.least + 1); ++copy) {
    if (copy >= repeat.least) {
      append(steps, {jump(Kind::fork, size + (repeat.most ? 1 : 2))});
    }
    append(steps, body);
  }
  if (!repeat.most) {
    append(steps, {jump(Kind::jump, -size - 1)});
  }
  return steps;
}

class Parser {
 public:
  explicit Parser(std::string_view pattern) : rest_(pattern) {}

  Steps parse() {
    Steps steps = alternatives(0);
    require(rest_.empty(), "it closes a group that was not opened");
    append(steps, {{.kind = Kind::accept}});
    return steps;
  }

 private:
  bool eat(std::string_view start) {
    const bool found = rest_.starts_with(start);
    rest_.remove_prefix(found ? start.size() : 0);
    return found;
  }

  char next() {
    require(!rest_.empty(), "it ends too early");
    const char byte = rest_.front();
    rest_.remove_prefix(1);
    return byte;
  }

  Steps alternatives(int depth) {
    require(depth <= Regex::kMaxDepth, "its groups are nested more than ", Regex::kMaxDepth,
            " deep");
    Steps steps;
    std::vector<std::int64_t> exits;
    Steps branch = sequence(depth);
    for (; eat("|"); branch = sequence(depth)) {
      append(steps, {jump(Kind::fork, std::ssize(branch) + 2)});
      append(steps, branch);
      exits.push_back(std::ssize(steps));
      append(steps, {{.kind = Kind::jump}});
    }
    append(steps, branch);
    for (const std::int64_t exit : exits) {
      steps[exit] = jump(Kind::jump, std::ssize(steps) - exit);
    }
    return steps;
  }

  Steps sequence(int depth) {
    Steps steps;
    while (!rest_.empty() && !rest_.starts_with('|') && !rest_.starts_with(')')) {
      require(!repeat(), "a repeat follows nothing, or another repeat");
      Steps item = atom(depth);
      if (const std::optional<Repeat> count = repeat()) {
        eat("?");  // laziness does not change whether it matches
        item = repeated(item, *count);
      }
      append(steps, item);
    }
    return steps;
  }

  std::optional<Repeat> repeat() {
    if (eat("*")) {
      return Repeat{};
    }
    if (eat("+")) {
      return Repeat{.least = 1};
    }
    if (eat("?")) {
      return Repeat{.most = 1};
    }
    return counted_repeat();
  }

  /// A brace that opens no count stands for itself.
  std::optional<Repeat> counted_repeat() {
    const std::string_view start = rest_;
    if (eat("{") && !eat("}")) {
      const std::optional<std::int64_t> least = number();
      const Repeat count = {.least = least.value_or(0), .most = eat(",") ? number() : least};
      if (eat("}")) {
        require(count.least <= count.most.value_or(count.least), "a repeat's counts are reversed");
        require(count.most != 0, "a repeat of zero is not supported");
        return count;
      }
    }
    rest_ = start;
    return std::nullopt;
  }

  std::optional<std::int64_t> number() {
    std::optional<std::int64_t> value;
    while (!rest_.empty() && holds(kDigits, rest_.front())) {
      value = std::min(value.value_or(0) * 10 + (next() - '0'), Regex::kMaxSteps + 1);
    }
    return value;
  }

  Steps atom(int depth) {
    if (eat("(")) {
      return group(depth + 1);
    }
    if (eat("^") || eat("\\A")) {
      return {{.kind = Kind::text_start}};
    }
    if (eat("$") || eat("\\Z")) {
      return {{.kind = Kind::text_end}};
    }
    if (eat("\\b")) {
      return {{.kind = Kind::word_edge}};
    }
    if (eat(".")) {
      return {{.bytes = ~only('\n')}};
    }
    return {{.bytes = eat("[") ? byte_class() : character().bytes}};
  }

  Steps group(int depth) {
    std::optional<Kind> look;
    if (eat("?=")) {
      look = Kind::look_ahead;
    } else if (eat("?!")) {
      look = Kind::look_ahead_not;
    } else if (eat("?P<")) {
      while (next() != '>') {
      }
    } else if (!eat("?:")) {
      require(!eat("?<"), "look-behind is not supported");
      require(!eat("?"), "inline flags and other extensions after \"(?\" are not supported");
    }
    Steps body = alternatives(depth);
    require(eat(")"), "a group is not closed");
    if (!look) {
      return body;
    }
    Steps steps = {jump(*look, std::ssize(body) + 2)};
    append(steps, body);
    append(steps, {{.kind = Kind::accept}});
    return steps;
  }

  struct Character {
    Bytes bytes;
    /// If it stands for just one.
    std::optional<unsigned char> literal = {};
  };

  Character character() {
    const bool escaped = eat("\\");
    const char byte = next();
    if (!escaped || !holds(kLetters | kDigits, byte)) {
      return {.bytes = only(byte), .literal = byte};
    }
    for (const auto& [name, bytes] :
         {std::pair('d', kDigits), std::pair('w', kWordBytes), std::pair('s', kSpaces)}) {
      if (byte == name || byte == std::toupper(name)) {
        return {.bytes = byte == name ? bytes : ~bytes};
      }
    }
    throw InvalidArgument(concat("the escape \\", byte, " is not supported"));
  }

  Bytes byte_class() {
    const bool negated = eat("^");
    Bytes bytes;
    do {
      const Character first = character();
      bytes |= first.bytes;
      if (!rest_.starts_with("-]") && eat("-")) {
        const Character last = character();
        require(first.literal && last.literal && first.literal <= last.literal,
                "a class has a bad range");
        bytes |= bytes_between(first.literal.value(), last.literal.value());
      }
    } while (!eat("]"));
    return negated ? ~bytes : bytes;
  }

  std::string_view rest_;
};

/// Follows all ways through the steps at once, one byte of the text at a time.
class Matcher {
 public:
  Matcher(std::string_view text, std::int64_t& budget) : text_(text), budget_(budget) {}

  bool accepts(std::span<const Step> steps, std::int64_t position) {
    spend(std::ssize(steps));
    std::vector<std::int64_t> visited_at(steps.size(), -1);
    std::vector<std::int64_t> here = {0};
    std::vector<std::int64_t> after;
    for (; !here.empty(); ++position, std::swap(here, after)) {
      while (!here.empty()) {
        const std::int64_t index = here.back();
        here.pop_back();
        spend(1);
        if (std::exchange(visited_at[index], position) == position) {
          continue;
        }
        const Step& step = steps[index];
        if (step.kind == Kind::accept) {
          return true;
        }
        if (step.kind == Kind::fork) {
          here.push_back(index + 1);
        }
        if (passes(steps.subspan(index), position)) {
          const std::int64_t distance = step.distance != 0 ? step.distance : 1;
          (step.kind == Kind::byte ? after : here).push_back(index + distance);
        }
      }
    }
    return false;
  }

 private:
  void spend(std::int64_t steps) {
    budget_ -= steps;
    require(budget_ >= 0, "matching takes too long");
  }

  [[nodiscard]] bool is_in(const Bytes& bytes, std::int64_t position) const {
    return 0 <= position && position < std::ssize(text_) && holds(bytes, text_[position]);
  }

  /// Whether the first of `steps` lets a match go on.
  bool passes(std::span<const Step> steps, std::int64_t position) {
    const Step& step = steps.front();
    switch (step.kind) {
      case Kind::byte:
        return is_in(step.bytes, position);
      case Kind::text_start:
        return position == 0;
      case Kind::text_end:
        return position == std::ssize(text_);
      case Kind::word_edge:
        return is_in(kWordBytes, position - 1) != is_in(kWordBytes, position);
      case Kind::look_ahead:
      case Kind::look_ahead_not:
        return accepts(steps.subspan(1, step.distance - 1), position) ==
               (step.kind == Kind::look_ahead);
      default:
        return true;
    }
  }

  std::string_view text_;
  std::int64_t& budget_;
};

}  // namespace

Regex::Regex(std::string_view pattern) : steps_(Parser(pattern).parse()) {}

Regex Regex::wildcard(std::string_view pattern) {
  const std::size_t last_bracket = pattern.rfind(']');
  std::string translated;
  bool in_class = false;
  for (std::size_t index = 0; index < pattern.size(); ++index) {
    const char byte = pattern[index];
    if (in_class) {
      translated += byte == '!' && pattern[index - 1] == '[' ? '^' : byte;
      in_class = byte != ']';
    } else if (byte == '*' || byte == '?') {
      translated += byte == '*' ? ".*" : ".";
    } else {
      in_class = byte == '[' && last_bracket != std::string_view::npos && index < last_bracket;
      translated.append(in_class || holds(kWordBytes, byte) ? "" : "\\").push_back(byte);
    }
  }
  return Regex(translated + '$');
}

bool Regex::matches(std::string_view text, std::int64_t& budget) const {
  return Matcher(text, budget).accepts(steps_, 0);
}

}  // namespace narrowgauge
