#include "model/families/mixture_settings.h"

#include "model/families/settings.h"
#include "ops/routing.h"

namespace narrowgauge::families {
namespace {

/// A number that has several names. Those that are present must agree.
std::int64_t read_aliased(const Json& config, std::initializer_list<std::string_view> keys,
                          Json::Range range, std::optional<std::int64_t> fallback) {
  const auto is_present = [&](std::string_view key) { return config[key].present(); };
  const auto* found = std::ranges::find_if(keys, is_present);
  const std::string_view first = found != keys.end() ? *found : *keys.begin();
  const std::int64_t value = config[first].integer(range, fallback);
  for (const std::string_view key : keys) {
    config[key].expect(config[key].integer(range, value) == value,
                       concat("equal ", first, ", which is ", value));
  }
  return value;
}

}  // namespace

MixtureSpec read_mixture(const Json& config, const DecoderConfig& decoder,
                         const MixtureDefaults& defaults) {
  const std::int64_t experts =
      read_aliased(config, {defaults.experts_key, "num_experts", "num_local_experts"},
                   {1, kMaxExperts}, defaults.experts);
  const std::int64_t top_k = read_aliased(config, {"num_experts_per_tok", "experts_per_token"},
                                          {1, kMaxExperts}, defaults.top_k);
  config["num_experts_per_tok"].expect(top_k <= experts,
                                       concat("be at most the number of experts, ", experts));
  return {.experts = experts,
          .expert_size = defaults.expert_size ? config["moe_intermediate_size"].integer(
                                                    kFeatures, defaults.expert_size)
                                              : decoder.mlp_size,
          .routing = {.top_k = top_k},
          .in_layer = std::vector(decoder.layers, true)};
}

bool read_switch(const Json& config, std::string_view key, bool fallback) {
  return config[key].boolean(fallback && !is_null(config, key));
}

}  // namespace narrowgauge::families
