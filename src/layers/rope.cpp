#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace narrowgauge {
namespace {

/// An entry of the table of frequencies.
struct Pair {
  const Rope& rope;
  std::int64_t index = 0;
  /// Whether it is in the row for sequences beyond the original context.
  bool extended = false;

  [[nodiscard]] float frequency(float slowed_by = 1) const {
    const float exponent = static_cast<float>(2 * index) / static_cast<float>(rope.width);
    return 1 / (slowed_by * std::pow(rope.base, exponent));
  }
};

float scaled(const Pair& pair, const Rope::Unscaled& /*rule*/) {
  return pair.frequency();
}

float scaled(const Pair& pair, const Rope::Linear& rule) {
  return pair.frequency() / rule.factor;
}

float scaled(const Pair& pair, const Rope::Dynamic& /*rule*/) {
  return pair.frequency();
}

float scaled(const Pair& pair, const Rope::Llama3& rule) {
  const float frequency = pair.frequency();
  const float wavelength = 1 / frequency * (2 * std::numbers::pi_v<float>);
  const float turns = 1 / wavelength * static_cast<float>(rule.original_context);
  if (turns >= rule.high_turns) {
    return frequency;
  }
  if (turns <= rule.low_turns) {
    return frequency / rule.factor;
  }
  const float kept = (turns - rule.low_turns) / (rule.high_turns - rule.low_turns);
  return (1 - kept) * frequency / rule.factor + kept * frequency;
}

float scaled(const Pair& pair, const Rope::Yarn& rule) {
  const auto width = static_cast<double>(pair.rope.width);
  const auto pair_that_makes = [&](double turns) {
    const double period =
        static_cast<double>(rule.original_context) / (2 * std::numbers::pi * turns);
    return width * std::log(period) / (2 * std::log(double{pair.rope.base}));
  };
  const double fast = pair_that_makes(rule.high_turns);
  const double slow = pair_that_makes(rule.low_turns);
  const double first = std::max(rule.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rule.whole_pairs ? std::ceil(slow) : slow, width - 1);

  const auto span = static_cast<float>(last == first ? 0.001 : last - first);
  const float progress = (static_cast<float>(pair.index) - static_cast<float>(first)) / span;
  const float kept = 1 - std::clamp(progress, 0.0F, 1.0F);
  return pair.frequency(rule.factor) * (1 - kept) + pair.frequency() * kept;
}

float scaled(const Pair& pair, const Rope::LongRope& rule) {
  return pair.frequency((pair.extended ? rule.long_factors : rule.short_factors).at(pair.index));
}

}  // namespace

Rotation rotation_of(const Rope& rope) {
  Rotation rotation = {.width = rope.width, .amplitude = rope.amplitude};
  if (const auto* dynamic = std::get_if<Rope::Dynamic>(&rope.scaling)) {
    rotation.extension = {.original_length = dynamic->original_context, .growth = dynamic->factor};
  } else if (const auto* long_rope = std::get_if<Rope::LongRope>(&rope.scaling)) {
    rotation.extension = {.original_length = long_rope->original_context};
  }
  return rotation;
}

std::vector<float> frequencies_of(const Rope& rope) {
  const Rotation rotation = rotation_of(rope);
  std::vector<float> frequencies;
  const auto add_row = [&](bool extended) {
    for (std::int64_t index = 0; index < rotation.pairs(); ++index) {
      const Pair pair = {.rope = rope, .index = index, .extended = extended};
      frequencies.push_back(
          std::visit([&pair](const auto& rule) { return scaled(pair, rule); }, rope.scaling));
    }
  };
  add_row(/*extended=*/false);
  if (rotation.extension) {
    add_row(/*extended=*/true);
  }
  return frequencies;
}

}  // namespace narrowgauge
