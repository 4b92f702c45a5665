#pragma once

#include <bitset>
#include <cstdint>
#include <string_view>
#include <vector>

namespace narrowgauge {

/// The part of Python's regular expressions that lists of modules use: classes, groups,
/// alternatives, repeats, anchors and look-ahead. Unlike `std::regex` it never backtracks, and it
/// recurses only as deep as groups are nested, so a config cannot hang or crash it.
class Regex {
 public:
  static constexpr int kMaxDepth = 32;
  /// With counted repeats written out.
  static constexpr std::int64_t kMaxSteps = 100'000;

  struct Step {
    enum class Kind : std::uint8_t {
      byte,  ///< consumes one of `bytes`
      fork,  ///< goes on, and also jumps
      jump,
      text_start,
      text_end,
      word_edge,
      look_ahead,  ///< jumps if the steps that follow reach their `accept`
      look_ahead_not,
      accept,
    };
    Kind kind = Kind::byte;
    /// Of a jump, from this step.
    std::int32_t distance = 0;
    std::bitset<256> bytes = {};
  };

  /// Throws `InvalidArgument` with the reason for a pattern that is malformed or unsupported.
  explicit Regex(std::string_view pattern);

  /// A pattern of the shell's `*`, `?` and `[...]`, which must match a whole text.
  [[nodiscard]] static Regex wildcard(std::string_view pattern);

  [[nodiscard]] std::int64_t size() const { return std::ssize(steps_); }

  /// As `re.match`: whether it matches some start of `text`. Each step that is taken comes off
  /// `budget`; throws `InvalidArgument` when that is spent.
  [[nodiscard]] bool matches(std::string_view text, std::int64_t& budget) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace narrowgauge
