#include "layers/rope.h"

#include <cmath>
#include <numbers>

namespace narrowgauge {
namespace {

float scaled(float frequency, const Rope::Unscaled& /*rule*/) {
  return frequency;
}

float scaled(float frequency, const Rope::Linear& rule) {
  return frequency / rule.factor;
}

float scaled(float frequency, const Rope::Llama3& rule) {
  const float wavelength = 1 / frequency * (2 * std::numbers::pi_v<float>);
  const float turns = 1 / wavelength * rule.original_context;
  if (turns >= rule.high_turns) {
    return frequency;
  }
  if (turns <= rule.low_turns) {
    return frequency / rule.factor;
  }
  const float kept = (turns - rule.low_turns) / (rule.high_turns - rule.low_turns);
  return (1 - kept) * frequency / rule.factor + kept * frequency;
}

}  // namespace

std::vector<float> frequencies_of(const Rope& rope) {
  std::vector<float> frequencies;
  for (std::int64_t pair = 0; pair < rope.width / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rope.width);
    const float plain = 1 / std::pow(rope.base, exponent);
    frequencies.push_back(
        std::visit([plain](const auto& rule) { return scaled(plain, rule); }, rope.scaling));
  }
  return frequencies;
}

}  // namespace narrowgauge
