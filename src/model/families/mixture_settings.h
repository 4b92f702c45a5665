#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "model/decoder_config.h"

// What the families with experts have in common.
namespace narrowgauge::families {

/// What absent settings stand for.
struct MixtureDefaults {
  /// The family's own name for the number of experts. transformers takes others too.
  std::string_view experts_key = {};
  std::int64_t experts = 1;
  std::optional<std::int64_t> top_k = {};
  /// If the experts are not as wide as a dense MLP.
  std::optional<std::int64_t> expert_size = {};
};

/// A mixture in every block, with the routing's defaults and no shared expert.
[[nodiscard]] MixtureSpec read_mixture(const Json& config, const DecoderConfig& decoder,
                                       const MixtureDefaults& defaults);

/// For the switches that transformers leaves off when they are null.
[[nodiscard]] bool read_switch(const Json& config, std::string_view key, bool fallback);

}  // namespace narrowgauge::families
