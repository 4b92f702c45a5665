#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/json.h"
#include "narrowgauge/rope.h"

namespace narrowgauge::families {

/// Where config.json describes one rotation. transformers 5 writes all of it in `parameters`;
/// version 4 wrote the rule in `scaling`, which wins, and the base beside it.
struct RopeSettings {
  Json config;
  Json parameters = config["rope_parameters"];
  Json scaling = config["rope_scaling"];
  Json base = config["rope_theta"];

  float default_base = Rope{}.base;
  /// By default, the whole context.
  std::optional<std::int64_t> default_original_context = {};
  /// Whether the family lets "partial_rotary_factor" leave part of a head unrotated.
  bool may_be_partial = false;
  /// Phi-3's first releases gave LongRoPE that name.
  bool yarn_means_long_rope = false;

  /// The object that names the rule.
  [[nodiscard]] Json rule() const {
    return scaling.present() && !scaling.keys().empty() ? scaling : parameters;
  }
};

[[nodiscard]] Rope read_rope(const RopeSettings& settings, std::int64_t head_size,
                             std::int64_t max_positions);

/// The longest sequence. The dynamic rule, and YaRN as users add it to a config, reach beyond the
/// `max_positions` that stands there.
[[nodiscard]] std::int64_t reach_of(const Rope& rope, std::int64_t max_positions);

}  // namespace narrowgauge::families
