#include "model/families/rope_settings.h"

#include <algorithm>
#include <string>
#include <vector>

#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

/// The object that names the rule. It notes the keys that are asked for, so that any other can be
/// refused.
class RuleSettings {
 public:
  RuleSettings(const RopeSettings& settings, std::int64_t max_positions)
      : settings_(settings), rule_(settings.rule()), max_positions_(max_positions) {}

  [[nodiscard]] Json operator[](std::string_view key) {
    known_.push_back(key);
    return rule_[key];
  }

  /// A setting that may also stand beside the rule, or in the parameters that it overrides.
  [[nodiscard]] Json shared(std::string_view key, const Json& beside) {
    return (*this)[key].or_else(beside).or_else(settings_.parameters[key]);
  }

  [[nodiscard]] std::int64_t max_positions() const { return max_positions_; }

  [[nodiscard]] std::int64_t original_context() {
    constexpr std::string_view kKey = "original_max_position_embeddings";
    return settings_.config[kKey]
        .or_else((*this)[kKey])
        .integer({2, kPositions.most}, settings_.default_original_context.value_or(max_positions_));
  }

  /// By default, how many times the original context fits into the whole.
  [[nodiscard]] float factor() {
    return (*this)["factor"].positive_number(static_cast<float>(max_positions_) /
                                             static_cast<float>(original_context()));
  }

  void refuse_unknown_keys() const {
    // These have no effect on the rules that do not ask for them.
    constexpr auto kInert =
        std::to_array<std::string_view>({"original_max_position_embeddings", "finetuned"});
    for (const std::string& key : rule_.present() ? rule_.keys() : std::vector<std::string>{}) {
      if (std::ranges::count(known_, key) + std::ranges::count(kInert, key) == 0) {
        expect_absent(rule_[key]);
      }
    }
  }

 private:
  const RopeSettings& settings_;
  Json rule_;
  std::int64_t max_positions_;
  std::vector<std::string_view> known_;
};

void read_unscaled(RuleSettings& /*rule*/, Rope& /*rope*/) {}

void read_linear(RuleSettings& rule, Rope& rope) {
  rope.scaling = Rope::Linear{.factor = rule["factor"].positive_number()};
}

void read_dynamic(RuleSettings& rule, Rope& rope) {
  rope.scaling = Rope::Dynamic{.factor = rule["factor"].positive_number(),
                               .original_context = rule.max_positions()};
}

void read_llama3(RuleSettings& rule, Rope& rope) {
  const Rope::Llama3 llama3 = {
      .factor = rule["factor"].positive_number(),
      .low_turns = rule["low_freq_factor"].positive_number(),
      .high_turns = rule["high_freq_factor"].positive_number(),
      .original_context = rule.original_context(),
  };
  rule["high_freq_factor"].expect(llama3.high_turns >= llama3.low_turns,
                                  "be at least low_freq_factor");
  rope.scaling = llama3;
}

void read_yarn(RuleSettings& rule, Rope& rope) {
  const Rope::Yarn yarn = {
      .factor = rule.factor(),
      .low_turns = rule["beta_slow"].positive_number(Rope::Yarn{}.low_turns),
      .high_turns = rule["beta_fast"].positive_number(Rope::Yarn{}.high_turns),
      .original_context = rule.original_context(),
      .whole_pairs = rule["truncate"].boolean(true),
  };
  rule["beta_fast"].expect(yarn.high_turns >= yarn.low_turns, "be at least beta_slow");
  rope.scaling = yarn;

  const Json own = rule["mscale"];
  const Json shared = rule["mscale_all_dim"];
  const double implied = own.is_set() && shared.is_set() ? yarn.gain(own.positive_number()) /
                                                               yarn.gain(shared.positive_number())
                                                         : yarn.gain();
  rope.amplitude = rule["attention_factor"].positive_number(static_cast<float>(implied));
}

std::vector<float> read_factors(const Json& list, std::int64_t pairs) {
  std::vector<float> factors;
  for (const Json& item : list.items(Heads::kMaxSize)) {
    factors.push_back(item.positive_number());
  }
  list.expect(std::ssize(factors) == pairs,
              concat("have a number for each of the ", pairs, " pairs that rotate"));
  return factors;
}

void read_long_rope(RuleSettings& rule, Rope& rope) {
  rope.scaling = Rope::LongRope{.short_factors = read_factors(rule["short_factor"], rope.width / 2),
                                .long_factors = read_factors(rule["long_factor"], rope.width / 2),
                                .original_context = rule.original_context(),
                                .factor = rule.factor()};
  if (const Json amplitude = rule["attention_factor"]; amplitude.present()) {
    rope.amplitude = amplitude.positive_number();
  }
}

constexpr auto kRules = std::to_array<Named<void (*)(RuleSettings&, Rope&)>>({
    {"default", read_unscaled},
    {"linear", read_linear},
    {"dynamic", read_dynamic},
    {"llama3", read_llama3},
    {"yarn", read_yarn},
    {"longrope", read_long_rope},
    {"su", read_long_rope},
});

std::int64_t read_width(const Json& setting, std::int64_t head_size, bool may_be_partial) {
  const float share = setting.positive_number(1);
  setting.expect(may_be_partial ? share <= 1 : share == 1,
                 may_be_partial ? "be at most 1" : "be 1");
  // In fp32, a product that should be whole can fall just short.
  const auto width = static_cast<std::int64_t>(share * static_cast<double>(head_size) + 1e-4);
  setting.expect(width > 0 && width % 2 == 0,
                 concat("pick an even number of a head's ", head_size, " channels"));
  return width;
}

}  // namespace

Rope read_rope(const RopeSettings& settings, std::int64_t head_size, std::int64_t max_positions) {
  RuleSettings rule(settings, max_positions);
  const Json share = rule.shared("partial_rotary_factor", settings.config["partial_rotary_factor"]);
  const Json base = rule.shared("rope_theta", settings.base);
  Rope rope = {.width = read_width(share, head_size, settings.may_be_partial),
               .base = base.positive_number(settings.default_base)};
  base.expect(rope.base > 1, "be above 1");

  const auto& [name, read] = look_up(kRules, rule["rope_type"].or_else(rule["type"]), "default");
  if (name == "yarn" && settings.yarn_means_long_rope) {
    read_long_rope(rule, rope);
  } else {
    read(rule, rope);
  }
  rule.refuse_unknown_keys();
  return rope;
}

std::int64_t reach_of(const Rope& rope, std::int64_t max_positions) {
  const auto stretched = [max_positions](const auto& rule) {
    const double reach =
        std::min<double>(rule.factor * static_cast<double>(rule.original_context), kPositions.most);
    return std::max(max_positions, static_cast<std::int64_t>(reach));
  };
  if (const auto* dynamic = std::get_if<Rope::Dynamic>(&rope.scaling)) {
    return stretched(*dynamic);
  }
  const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling);
  return yarn != nullptr ? stretched(*yarn) : max_positions;
}

}  // namespace narrowgauge::families
