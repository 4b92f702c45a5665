#include <cmath>
#include <string>

#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

/// `fallback` if it is absent, and none if it is null.
std::optional<float> read_softcap(const Json& config, std::string_view key,
                                  std::optional<float> fallback) {
  if (config[key].present()) {
    return config[key].positive_number();
  }
  return is_null(config, key) ? std::nullopt : fallback;
}

DecoderConfig read_gemma(const Json& config, std::int64_t vocabulary, std::int64_t max_positions) {
  DecoderConfig decoder = read_llama_like(config, {.layers = 26,
                                                   .hidden_size = 2304,
                                                   .mlp_size = 9216,
                                                   .vocabulary = vocabulary,
                                                   .max_positions = max_positions,
                                                   .heads = 8,
                                                   .key_value_heads = 4,
                                                   .head_size = 256,
                                                   .activation_key = "hidden_activation",
                                                   .activation = "gelu_pytorch_tanh",
                                                   .tied_embeddings = true});
  expect_false(config["use_bidirectional_attention"]);
  expect_false(config["mlp_bias"]);
  const bool attention_bias = config["attention_bias"].boolean(false);
  decoder.biases = {.qkv = attention_bias, .output = attention_bias};
  decoder.embedding_scale = static_cast<float>(std::sqrt(decoder.hidden_size));
  decoder.norm_weight_offset = 1;
  decoder.names.attention_output_norm = "post_attention_layernorm";
  decoder.names.mlp_norm = "pre_feedforward_layernorm";
  decoder.names.mlp_output_norm = "post_feedforward_layernorm";

  const float scale = inverse_root(config["query_pre_attn_scalar"].positive_number(256));
  for (DecoderAttentionSpec& attention : decoder.attention) {
    attention.scale = scale;
  }
  return decoder;
}

/// The last layer of every `period` sees all tokens, and the others slide.
Sliding in_periods(const Json& config, std::int64_t period) {
  const std::optional<std::int64_t> window = read_window(config, 4096);
  config["sliding_window"].expect(window.has_value(), "be a number");
  return {.window = window,
          .slides = [period](std::int64_t layer) { return (layer + 1) % period != 0; }};
}

}  // namespace

DecoderConfig read_gemma2(const Json& config) {
  DecoderConfig decoder = read_gemma(config, 256000, 8192);
  decoder.logit_softcap = read_softcap(config, "final_logit_softcapping", 30);
  for (DecoderAttentionSpec& attention : decoder.attention) {
    attention.softcap = read_softcap(config, "attn_logit_softcapping", 50);
  }
  read_positions(decoder, {config}, in_periods(config, 2));
  return decoder;
}

DecoderConfig read_gemma3_text(const Json& config) {
  DecoderConfig decoder = read_gemma(config, 262208, 131072);
  // transformers keeps these two and does not apply them, so their meaning is in doubt.
  expect_absent(config["attn_logit_softcapping"]);
  expect_absent(config["original_max_position_embeddings"]);
  decoder.logit_softcap = read_softcap(config, "final_logit_softcapping", std::nullopt);
  decoder.names.query_norm = "self_attn.q_norm";
  decoder.names.key_norm = "self_attn.k_norm";

  const Json ropes = config["rope_parameters"];
  for (const std::string& type : ropes.present() ? ropes.keys() : std::vector<std::string>{}) {
    ropes[type].expect(type == "full_attention" || type == "sliding_attention",
                       "stand within full_attention or sliding_attention");
  }
  Sliding sliding = in_periods(config, config["sliding_window_pattern"].integer(kLayers, 6));
  const Json local = ropes["sliding_attention"];
  sliding.rope = {.config = config,
                  .parameters = local,
                  .scaling = local,
                  .base = config["rope_local_base_freq"]};
  // Unlike in other families, a rule in rope_scaling leaves the base in rope_parameters in force.
  const Json global = ropes["full_attention"];
  read_positions(decoder,
                 {.config = config,
                  .parameters = global,
                  .base = global["rope_theta"].or_else(config["rope_theta"]),
                  .default_base = 1e6F},
                 sliding);
  return decoder;
}

DecoderConfig read_gemma3(const Json& config) {
  const Json text = config["text_config"];
  text.expect(text.present(), "describe the text model");
  text["model_type"].expect(text["model_type"].text("gemma3_text") == "gemma3_text",
                            "be gemma3_text");
  // transformers applies it only to a text model on its own.
  expect_absent(text["final_logit_softcapping"]);

  DecoderConfig decoder = read_gemma3_text(text);
  decoder.tied_embeddings = config["tie_word_embeddings"].boolean(decoder.tied_embeddings);
  decoder.names.roots = {{.body = "language_model.model.", .head = "language_model."},
                         {"model.language_model."},
                         {"language_model."}};
  decoder.names.unused.insert(decoder.names.unused.end(),
                              {"vision_tower.", "multi_modal_projector."});
  return decoder;
}

}  // namespace narrowgauge::families
