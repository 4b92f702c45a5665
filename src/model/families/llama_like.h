#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "model/decoder_config.h"
#include "model/families/rope_settings.h"

// What the families that descend from Llama have in common: RMS norms, rotation, a gated MLP, and
// most names of settings and modules.
namespace narrowgauge::families {

/// What absent settings stand for. The values here are Llama's.
struct Defaults {
  std::int64_t layers = 32;
  std::int64_t hidden_size = 4096;
  std::int64_t mlp_size = 11008;
  std::int64_t vocabulary = 32000;
  std::int64_t max_positions = 2048;
  std::int64_t heads = 32;
  /// These two otherwise follow from the heads.
  std::optional<std::int64_t> key_value_heads = {};
  std::optional<std::int64_t> head_size = {};
  float norm_epsilon = 1e-6F;
  std::string_view activation_key = "hidden_act";
  std::string_view activation = "silu";
  bool tied_embeddings = false;
};

/// A decoder without biases, whose layers attend to all earlier tokens and do not rotate yet.
[[nodiscard]] DecoderConfig read_llama_like(const Json& config, const Defaults& defaults);

/// Which layers have a sliding window, and how they differ from the others.
struct Sliding {
  std::optional<std::int64_t> window = {};
  /// Decides unless there are "layer_types".
  std::function<bool(std::int64_t layer)> slides;
  /// If they have a rotation of their own.
  std::optional<RopeSettings> rope = {};
  /// If not, "layer_types" must agree with `slides`, as transformers' masks do not heed them.
  bool heeds_layer_types = true;
};

[[nodiscard]] std::optional<std::int64_t> read_window(const Json& config,
                                                      std::optional<std::int64_t> fallback);

[[nodiscard]] std::optional<std::int64_t> read_qwen_window(const Json& config);

/// Every layer slides, if there is a window.
[[nodiscard]] Sliding in_every_layer(std::optional<std::int64_t> window);

/// The same for a family that cannot have layers of both kinds.
[[nodiscard]] Sliding in_all_layers_or_none(std::optional<std::int64_t> window);

/// Gives each layer its rotation and its mask.
void read_positions(DecoderConfig& decoder, const RopeSettings& rope, const Sliding& sliding);

}  // namespace narrowgauge::families
