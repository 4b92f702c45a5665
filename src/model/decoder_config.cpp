#include "model/decoder_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr Json::Range kLayers = {1, 1024};
constexpr Json::Range kHeads = {1, 1024};
constexpr Json::Range kHeadSize = {1, Heads::kMaxSize};
constexpr Json::Range kFeatures = {1, 1 << 20};
constexpr Json::Range kVocabulary = {1, 1 << 24};
/// The rotation needs positions to be exact in fp32.
constexpr Json::Range kPositions = {1, 1 << 24};

template <class Value>
struct Named {
  std::string_view name;
  Value value;
};

/// The row of `table` that `choice` names.
template <class Value, std::size_t kRows>
const Named<Value>& look_up(const std::array<Named<Value>, kRows>& table, const Json& choice,
                            std::optional<std::string_view> fallback = {}) {
  const auto* found = std::ranges::find(table, choice.text(fallback), &Named<Value>::name);
  if (found == table.end()) {
    std::array<std::string_view, kRows> names;
    std::ranges::transform(table, names.begin(), &Named<Value>::name);
    choice.reject(concat("be one of those supported (", comma_separated(names), ')'));
  }
  return *found;
}

constexpr auto kActivations = std::to_array<Named<Activation>>({
    {"silu", Activation::silu},
    {"swish", Activation::silu},
    {"gelu", Activation::gelu},
    {"gelu_new", Activation::gelu_tanh},
    {"gelu_fast", Activation::gelu_tanh},
    {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"relu", Activation::relu},
});

Rope::Scaling read_no_scaling(const Json& /*rope*/, const Json& /*config*/) {
  return Rope::Unscaled{};
}

Rope::Scaling read_linear_scaling(const Json& rope, const Json& /*config*/) {
  return Rope::Linear{.factor = rope["factor"].positive_number()};
}

Rope::Scaling read_llama3_scaling(const Json& rope, const Json& config) {
  const Json original_context = config["original_max_position_embeddings"]
                                    .or_else(rope["original_max_position_embeddings"])
                                    .or_else(config["max_position_embeddings"]);
  const Rope::Llama3 rule = {
      .factor = rope["factor"].positive_number(),
      .low_turns = rope["low_freq_factor"].positive_number(),
      .high_turns = rope["high_freq_factor"].positive_number(),
      .original_context = original_context.positive_number(),
  };
  rope["high_freq_factor"].expect(rule.high_turns >= rule.low_turns, "be at least low_freq_factor");
  return rule;
}

constexpr auto kRopeRules = std::to_array<Named<Rope::Scaling (*)(const Json&, const Json&)>>({
    {"default", read_no_scaling},
    {"linear", read_linear_scaling},
    {"llama3", read_llama3_scaling},
});

/// Before version 5, transformers wrote "rope_scaling" and kept the base beside it.
Rope read_rope(const Json& config, std::int64_t head_size) {
  const Json legacy = config["rope_scaling"];
  const Json rope = legacy.present() && !legacy.keys().empty() ? legacy : config["rope_parameters"];
  const auto setting = [&](std::string_view key) { return rope[key].or_else(config[key]); };

  const Json share = setting("partial_rotary_factor");
  share.expect(share.positive_number(1) == 1, "be 1");
  const auto& rule = look_up(kRopeRules, rope["rope_type"].or_else(rope["type"]), "default");
  return {
      .width = head_size,
      .base = setting("rope_theta").positive_number(Rope{}.base),
      .scaling = rule.value(rope, config),
  };
}

/// The head size at which the heads share out the hidden features.
std::int64_t implied_head_size(const Json& hidden_size, std::int64_t heads) {
  const std::int64_t features = hidden_size.integer(kFeatures);
  hidden_size.expect(features % heads == 0 && features / heads <= Heads::kMaxSize,
                     concat("divide into ", heads, " heads of at most ", Heads::kMaxSize));
  return features / heads;
}

float inverse_root(std::int64_t value) {
  return static_cast<float>(1 / std::sqrt(static_cast<double>(value)));
}

Heads read_rotary_heads(const Json& config) {
  const Json key_value = config["num_key_value_heads"];
  const Json size = config["head_dim"];
  Heads heads;
  heads.query = config["num_attention_heads"].integer(kHeads);
  heads.key_value = key_value.integer(kHeads, heads.query);
  heads.size = size.present() ? size.integer(kHeadSize)
                              : implied_head_size(config["hidden_size"], heads.query);
  key_value.expect(heads.query % heads.key_value == 0,
                   concat("divide the ", heads.query, " attention heads"));
  size.or_else(config["hidden_size"]).expect(heads.size % 2 == 0, "give heads of an even size");
  return heads;
}

DecoderConfig read_llama(const Json& config) {
  const Heads heads = read_rotary_heads(config);
  return {
      .layers = config["num_hidden_layers"].integer(kLayers),
      .hidden_size = config["hidden_size"].integer(kFeatures),
      .mlp_size = config["intermediate_size"].integer(kFeatures),
      .vocabulary = config["vocab_size"].integer(kVocabulary),
      .max_positions = config["max_position_embeddings"].integer(kPositions, 2048),
      .heads = heads,
      .rope = read_rope(config, heads.size),
      .attention_scale = inverse_root(heads.size),
      .norm = {Norm::Kind::rms, config["rms_norm_eps"].positive_number(1e-6F)},
      .activation = look_up(kActivations, config["hidden_act"], "silu").value,
      .attention_bias = config["attention_bias"].boolean(false),
      .mlp_bias = config["mlp_bias"].boolean(false),
      .tied_embeddings = config["tie_word_embeddings"].boolean(false),
      .names =
          {
              .prefix = "model.",
              .token_embedding = "embed_tokens",
              .final_norm = "norm",
              .blocks = "layers",
              .attention_norm = "input_layernorm",
              .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
              .attention_output = "self_attn.o_proj",
              .mlp_norm = "post_attention_layernorm",
              .up = {"mlp.gate_proj", "mlp.up_proj"},
              .down = "mlp.down_proj",
              .buffers = {"rotary_emb.inv_freq"},
          },
  };
}

/// transformers also takes Llama's names for GPT-2's sizes, and lets them win.
void check_gpt2_aliases(const Json& config) {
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

DecoderConfig read_gpt2(const Json& config) {
  check_gpt2_aliases(config);
  const std::int64_t hidden_size = config["n_embd"].integer(kFeatures);
  const std::int64_t heads = config["n_head"].integer(kHeads);
  const std::int64_t head_size = implied_head_size(config["n_embd"], heads);
  return {
      .layers = config["n_layer"].integer(kLayers),
      .hidden_size = hidden_size,
      .mlp_size = config["n_inner"].integer(kFeatures, 4 * hidden_size),
      .vocabulary = config["vocab_size"].integer(kVocabulary),
      .max_positions = config["n_positions"].integer(kPositions, 1024),
      .heads = {.query = heads, .key_value = heads, .size = head_size},
      .attention_scale = config["scale_attn_weights"].boolean(true) ? inverse_root(head_size) : 1,
      .scale_by_depth = config["scale_attn_by_inverse_layer_idx"].boolean(false),
      .norm = {Norm::Kind::layer, config["layer_norm_epsilon"].positive_number(1e-5F)},
      .activation = look_up(kActivations, config["activation_function"], "gelu_new").value,
      .attention_bias = true,
      .mlp_bias = true,
      .tied_embeddings = config["tie_word_embeddings"].boolean(true),
      .names =
          {
              .prefix = "transformer.",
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
              .buffers = {".attn.bias", ".attn.masked_bias"},
          },
  };
}

constexpr auto kFamilies = std::to_array<Named<DecoderConfig (*)(const Json&)>>({
    {"llama", read_llama},
    {"gpt2", read_gpt2},
});

}  // namespace

DecoderConfig read_decoder_config(const Json& config) {
  const auto& family = look_up(kFamilies, config["model_type"]);
  config["is_causal"].expect(config["is_causal"].boolean(true), "be true");
  DecoderConfig decoder = family.value(config);
  decoder.family = family.name;
  return decoder;
}

}  // namespace narrowgauge
