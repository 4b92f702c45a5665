#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/check.h"
#include "layers/arguments.h"
#include "narrowgauge/attention_tables.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMaxAxes = 3;
constexpr auto kMaxPosition = static_cast<float>(INT32_MAX);

bool is_two_dimensional(const Rope& rope) {
  return rope.pairing == Rope::Pairing::two_dimensional;
}

void check_context(std::int64_t original_context) {
  require(original_context >= 2 && original_context <= kMaxExtent,
          "Rope: the original context must be from 2 to 2^30, got ", original_context);
}

template <class Rule>
void check_blend(const Rule& rule) {
  check_positive(rule.factor, "Rope: the factor");
  check_positive(rule.low_turns, "Rope: low_turns");
  check_positive(rule.high_turns, "Rope: high_turns");
  require(rule.high_turns >= rule.low_turns, "Rope: high_turns must be at least low_turns, got ",
          rule.high_turns, " and ", rule.low_turns);
  check_context(rule.original_context);
}

/// Visits a `Rope::Scaling`.
struct RuleCheck {
  const Rope& rope;

  void operator()(const Rope::Unscaled& /*rule*/) const {}
  void operator()(const Rope::Llama3& rule) const { check_blend(rule); }
  void operator()(const Rope::Yarn& rule) const { check_blend(rule); }

  void operator()(const Rope::Linear& rule) const {
    check_positive(rule.factor, "Rope: the factor");
  }

  void operator()(const Rope::Dynamic& rule) const {
    check_positive(rule.factor, "Rope: the factor");
    check_context(rule.original_context);
  }

  void operator()(const Rope::LongRope& rule) const {
    check_positive(rule.factor, "Rope: the factor");
    check_context(rule.original_context);
    for (const std::vector<float>* factors : {&rule.short_factors, &rule.long_factors}) {
      require(std::ssize(*factors) == rope.width / 2, "Rope: LongRoPE needs factors for the ",
              rope.width / 2, " pairs, got ", factors->size());
      for (const float factor : *factors) {
        check_positive(factor, "Rope: a pair's factor");
      }
    }
  }
};

void check_sections(const Rope::Sections& sections, std::int64_t pairs) {
  const std::vector<std::int64_t>& counts = sections.pairs;
  const std::int64_t axes = std::ssize(counts);
  const auto is_count = [pairs](std::int64_t count) { return count >= 0 && count <= pairs; };
  require(axes >= 2 && axes <= kMaxAxes && std::ranges::all_of(counts, is_count) &&
              std::reduce(counts.begin(), counts.end()) == pairs,
          "Rope: two or three sections must add up to the ", pairs, " pairs, got ", counts);
  for (std::int64_t axis = 1; sections.interleaved && axis < axes; ++axis) {
    require((counts[axis] - 1) * axes + axis < pairs, "Rope: the sections ", counts,
            " cannot be interleaved, since axis ", axis, " has more pairs than turns");
  }
}

float usual_amplitude(const Rope::Scaling& scaling) {
  if (const auto* yarn = std::get_if<Rope::Yarn>(&scaling)) {
    return static_cast<float>(yarn->gain());
  }
  if (const auto* rule = std::get_if<Rope::LongRope>(&scaling)) {
    const double stretch = std::max<double>(rule->factor, 1);
    return static_cast<float>(std::sqrt(1 + std::log(stretch) / std::log(rule->original_context)));
  }
  return 1;
}

/// An entry of the table of frequencies.
struct Pair {
  const Rope& rope;
  std::int64_t index = 0;
  /// Whether it is in the row for sequences beyond the original context.
  bool extended = false;

  [[nodiscard]] float frequency(float slowed_by = 1) const {
    const std::int64_t width = is_two_dimensional(rope) ? rope.width / 2 : rope.width;
    const float exponent = static_cast<float>(2 * index % width) / static_cast<float>(width);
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

double Rope::Yarn::gain(double strength) const {
  return 1 + 0.1 * strength * std::log(std::max<double>(factor, 1));
}

void validate(const Rope& rope) {
  require(rope.width > 0 && rope.width <= Heads::kMaxLatentSize && rope.width % 2 == 0,
          "Rope: the width must be even and from 2 to ", Heads::kMaxLatentSize, ", got ",
          rope.width);
  require(rope.first_channel >= 0, "Rope: the first channel must not be negative, got ",
          rope.first_channel);
  require(std::isfinite(rope.base) && rope.base > 1,
          "Rope: the base must be finite and above 1, got ", rope.base);
  check_positive(rope.amplitude.value_or(1), "Rope: the amplitude");
  std::visit(RuleCheck{rope}, rope.scaling);
  if (rope.sections) {
    check_sections(*rope.sections, rope.width / 2);
  }
  if (is_two_dimensional(rope)) {
    require(rope.width % 4 == 0, "Rope: two dimensions need a width that is a multiple of 4, got ",
            rope.width);
    require(!rope.sections && (std::holds_alternative<Rope::Unscaled>(rope.scaling) ||
                               std::holds_alternative<Rope::Linear>(rope.scaling)),
            "Rope: two dimensions take no sections, and no scaling but a linear one");
  }
  for (const float frequency : frequencies_of(rope)) {
    require(
        std::isfinite(frequency * kMaxPosition),
        "Rope: a factor is too small: every position's angle must be finite, but a frequency is ",
        frequency);
  }
}

Rotation rotation_of(const Rope& rope) {
  Rotation rotation = {.width = rope.width,
                       .amplitude = rope.amplitude.value_or(usual_amplitude(rope.scaling)),
                       .first_channel = rope.first_channel};
  if (rope.pairing == Rope::Pairing::adjacent) {
    rotation.pair_distance = 1;
  } else if (is_two_dimensional(rope)) {
    rotation.pair_distance = rope.width / 4;
    rotation.axes = 2;
  }
  if (rope.sections) {
    rotation.axes = static_cast<int>(rope.sections->pairs.size());
  }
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

std::vector<std::int32_t> pair_axes_of(const Rope& rope) {
  const Rotation rotation = rotation_of(rope);
  const Rope::Sections sections = rope.sections.value_or(
      Rope::Sections{std::vector<std::int64_t>(rotation.axes, rotation.pairs() / rotation.axes)});
  std::vector<std::int32_t> axes(rotation.pairs());
  std::int64_t first = sections.pairs.front();
  for (std::int32_t axis = 1; axis < rotation.axes; ++axis) {
    for (std::int64_t turn = 0; turn < sections.pairs[axis]; ++turn) {
      axes[sections.interleaved ? turn * rotation.axes + axis : first + turn] = axis;
    }
    first += sections.pairs[axis];
  }
  return axes;
}

RopeTables rope_tables(const Rope& rope, std::span<const std::int32_t> positions,
                       std::optional<std::int64_t> length) {
  validate(rope);
  const Rotation rotation = rotation_of(rope);
  require(std::ssize(positions) % rotation.axes == 0, "rope_tables: ", positions.size(),
          " positions do not divide among ", rotation.axes, " axes");
  const std::int64_t tokens = std::ssize(positions) / rotation.axes;
  const std::int64_t reached = tokens == 0 ? 0 : std::int64_t{std::ranges::max(positions)} + 1;
  const std::vector<float> frequencies = frequencies_of(rope);
  const std::vector<std::int32_t> axes = pair_axes_of(rope);

  RopeTables tables = {.cos = Tensor::allocate(DType::f32, {tokens, rotation.pairs()}),
                       .sin = Tensor::allocate(DType::f32, {tokens, rotation.pairs()})};
  const Matrix cosines = as_matrix(tables.cos, "rope_tables");
  const Matrix sines = as_matrix(tables.sin, "rope_tables");
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (std::int64_t pair = 0; pair < rotation.pairs(); ++pair) {
      const float angle = static_cast<float>(positions[axes[pair] * tokens + token]) *
                          rotation.frequency(frequencies.data(), pair, length.value_or(reached));
      cosines.row<float>(token)[pair] = rotation.amplitude * std::cos(angle);
      sines.row<float>(token)[pair] = rotation.amplitude * std::sin(angle);
    }
  }
  return tables;
}

}  // namespace narrowgauge
