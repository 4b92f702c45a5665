#include "model/families/families.h"
#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

/// transformers also takes Llama's names for GPT-2's sizes, and lets them win.
void check_aliases(const Json& config) {
  constexpr auto kAliases = std::to_array<Named<std::string_view>>({
      {"hidden_size", "n_embd"},
      {"num_attention_heads", "n_head"},
      {"num_hidden_layers", "n_layer"},
      {"max_position_embeddings", "n_positions"},
  });
  for (const auto& [alias, key] : kAliases) {
    if (config[alias].present()) {
      const std::int64_t value = config[key].integer(kPositions);
      config[alias].expect(config[alias].integer(kPositions) == value,
                           concat("equal ", key, ", which is ", value));
    }
  }
}

std::vector<DecoderAttentionSpec> read_attention(const Json& config, const Heads& heads) {
  const float scale = config["scale_attn_weights"].boolean(true)
                          ? inverse_root(static_cast<double>(heads.size))
                          : 1;
  const bool by_depth = config["scale_attn_by_inverse_layer_idx"].boolean(false);
  std::vector<DecoderAttentionSpec> layers(config["n_layer"].integer(kLayers, 12));
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const float depth = by_depth ? static_cast<float>(index + 1) : 1;
    layers[index] = {.heads = heads, .scale = scale / depth};
  }
  return layers;
}

}  // namespace

DecoderConfig read_gpt2(const Json& config) {
  check_aliases(config);
  const std::int64_t hidden_size = config["n_embd"].integer(kFeatures, 768);
  const std::int64_t count = config["n_head"].integer(kHeads, 12);
  const Heads heads = {.query = count,
                       .key_value = count,
                       .size = implied_head_size(config["n_embd"], hidden_size, count)};
  const std::vector<DecoderAttentionSpec> attention = read_attention(config, heads);
  return {
      .layers = std::ssize(attention),
      .hidden_size = hidden_size,
      .mlp_size = config["n_inner"].integer(kFeatures, 4 * hidden_size),
      .vocabulary = config["vocab_size"].integer(kVocabulary, 50257),
      .max_positions = config["n_positions"].integer(kPositions, 1024),
      .heads = heads,
      .attention = attention,
      .norm = {Norm::Kind::layer, config["layer_norm_epsilon"].positive_number(1e-5F)},
      .activation = read_activation(config["activation_function"], "gelu_new"),
      .biases = {.qkv = true, .output = true, .mlp = true},
      .tied_embeddings = config["tie_word_embeddings"].boolean(true),
      .names =
          {
              .roots = {{"transformer."}, {""}},
              .token_embedding = "wte",
              .position_embedding = "wpe",
              .final_norm = "ln_f",
              .blocks = "h",
              .attention_norm = "ln_1",
              .qkv = {"attn.c_attn"},
              .attention_output = "attn.c_proj",
              .mlp_norm = "ln_2",
              .up = {"mlp.c_fc"},
              .down = "mlp.c_proj",
              .transposed = true,
              .unused = {".attn.bias", ".attn.masked_bias"},
          },
  };
}

}  // namespace narrowgauge::families
