#include "model/families/llama_like.h"

#include <vector>

#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

Heads read_heads(const Json& config, const Defaults& defaults, std::int64_t hidden_size) {
  const Json key_value = config["num_key_value_heads"];
  const Json size = config["head_dim"];
  Heads heads;
  heads.query = config["num_attention_heads"].integer(kHeads, defaults.heads);
  heads.key_value = is_null(config, "num_key_value_heads")
                        ? heads.query
                        : key_value.integer(kHeads, defaults.key_value_heads.value_or(heads.query));
  heads.size = size.present() || defaults.head_size
                   ? size.integer(kHeadSize, defaults.head_size)
                   : implied_head_size(config["hidden_size"], hidden_size, heads.query);
  key_value.expect(heads.query % heads.key_value == 0,
                   concat("divide the ", heads.query, " attention heads"));
  size.or_else(config["hidden_size"]).expect(heads.size % 2 == 0, "give heads of an even size");
  return heads;
}

/// Whether each layer slides.
std::vector<bool> read_layer_types(const Json& types, std::int64_t layers, const Sliding& sliding) {
  constexpr auto kTypes =
      std::to_array<Named<bool>>({{"full_attention", false}, {"sliding_attention", true}});
  std::vector<bool> slides;
  if (!types.present()) {
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      slides.push_back(sliding.slides(layer));
    }
    return slides;
  }
  for (const Json& type : types.items(kLayers.most)) {
    const bool is_sliding = look_up(kTypes, type).value;
    const bool is_usual = is_sliding == sliding.slides(std::ssize(slides));
    type.expect(sliding.heeds_layer_types || is_usual,
                "agree with the window's settings, as this model has one mask for all layers");
    slides.push_back(is_sliding);
    type.expect(sliding.window || !slides.back(), "be full_attention, as no window is in use");
  }
  types.expect(std::ssize(slides) == layers, concat("name each of the ", layers, " layers"));
  return slides;
}

}  // namespace

DecoderConfig read_llama_like(const Json& config, const Defaults& defaults) {
  const std::int64_t layers = config["num_hidden_layers"].integer(kLayers, defaults.layers);
  const std::int64_t hidden_size = config["hidden_size"].integer(kFeatures, defaults.hidden_size);
  const Heads heads = read_heads(config, defaults, hidden_size);
  const DecoderAttentionSpec attention = {.heads = heads,
                                          .scale = inverse_root(static_cast<double>(heads.size))};
  return {
      .layers = layers,
      .hidden_size = hidden_size,
      .mlp_size = config["intermediate_size"].integer(kFeatures, defaults.mlp_size),
      .vocabulary = config["vocab_size"].integer(kVocabulary, defaults.vocabulary),
      .max_positions =
          config["max_position_embeddings"].integer(kPositions, defaults.max_positions),
      .heads = heads,
      .attention = std::vector(layers, attention),
      .norm = {Norm::Kind::rms, config["rms_norm_eps"].positive_number(defaults.norm_epsilon)},
      .activation = read_activation(config[defaults.activation_key], defaults.activation),
      .gated = true,
      .tied_embeddings = config["tie_word_embeddings"].boolean(defaults.tied_embeddings),
      .names =
          {
              .roots = {{"model."}, {""}},
              .token_embedding = "embed_tokens",
              .final_norm = "norm",
              .blocks = "layers",
              .attention_norm = "input_layernorm",
              .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
              .attention_output = "self_attn.o_proj",
              .mlp_norm = "post_attention_layernorm",
              .up = {"mlp.gate_proj", "mlp.up_proj"},
              .down = "mlp.down_proj",
              .unused = {"rotary_emb.inv_freq"},
          },
  };
}

std::optional<std::int64_t> read_window(const Json& config, std::optional<std::int64_t> fallback) {
  const Json window = config["sliding_window"];
  if (window.present()) {
    return window.integer({1, 1 << 30});
  }
  return is_null(config, "sliding_window") ? std::nullopt : fallback;
}

std::optional<std::int64_t> read_qwen_window(const Json& config) {
  return config["use_sliding_window"].boolean(false) ? read_window(config, 4096) : std::nullopt;
}

Sliding in_every_layer(std::optional<std::int64_t> window) {
  return {.window = window, .slides = [window](std::int64_t) { return window.has_value(); }};
}

Sliding in_all_layers_or_none(std::optional<std::int64_t> window) {
  Sliding sliding = in_every_layer(window);
  sliding.heeds_layer_types = false;
  return sliding;
}

void read_positions(DecoderConfig& decoder, const RopeSettings& rope, const Sliding& sliding) {
  const std::int64_t channels = decoder.latent ? decoder.latent->shared : decoder.heads.size;
  const Rope global = read_rope(rope, channels, decoder.max_positions);
  const Rope local =
      sliding.rope ? read_rope(*sliding.rope, channels, decoder.max_positions) : global;
  decoder.max_positions = reach_of(global, decoder.max_positions);
  // A window that no sequence fills would only cost time.
  const auto window = sliding.window < decoder.max_positions ? sliding.window : std::nullopt;

  const std::vector<bool> slides =
      read_layer_types(rope.config["layer_types"], decoder.layers, sliding);
  for (std::int64_t layer = 0; layer < decoder.layers; ++layer) {
    decoder.attention[layer].rope = slides[layer] ? local : global;
    decoder.attention[layer].window = slides[layer] ? window : std::nullopt;
  }
}

}  // namespace narrowgauge::families
