#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/settings.h"

// Llama, and the families that differ from it in a few settings.
namespace narrowgauge::families {
namespace {

DecoderConfig read_qwen(const Json& config, std::optional<std::int64_t> head_size) {
  DecoderConfig decoder = read_llama_like(config, {.mlp_size = 22016,
                                                   .vocabulary = 151936,
                                                   .max_positions = 32768,
                                                   .key_value_heads = 32,
                                                   .head_size = head_size});
  expect_absent(config["dual_chunk_attention_config"]);
  expect_false(config["mlp_bias"]);

  const std::optional<std::int64_t> window = read_qwen_window(config);
  const std::int64_t full_layers = config["max_window_layers"].integer({0, kLayers.most}, 28);
  const auto slides = [&](std::int64_t layer) { return window && layer >= full_layers; };
  read_positions(decoder, {config}, {.window = window, .slides = slides});
  return decoder;
}

}  // namespace

DecoderConfig read_llama(const Json& config) {
  DecoderConfig decoder = read_llama_like(config, {});
  const bool attention_bias = config["attention_bias"].boolean(false);
  decoder.biases = {
      .qkv = attention_bias, .output = attention_bias, .mlp = config["mlp_bias"].boolean(false)};
  read_positions(decoder, {config}, in_every_layer(std::nullopt));

  // Models converted from other families may bring one. transformers' cache heeds it, and its mask
  // does not.
  const bool slides =
      config["use_sliding_window"].boolean(true) &&
      read_window(config, {}).value_or(decoder.max_positions) < decoder.max_positions;
  config["sliding_window"].expect(!slides, "be null for a llama; model_type mistral has a window");
  return decoder;
}

DecoderConfig read_mistral(const Json& config) {
  DecoderConfig decoder =
      read_llama_like(config, {.mlp_size = 14336, .max_positions = 131072, .key_value_heads = 8});
  expect_no_biases(config);
  read_positions(decoder, {config}, in_every_layer(read_window(config, 4096)));
  return decoder;
}

DecoderConfig read_qwen2(const Json& config) {
  DecoderConfig decoder = read_qwen(config, std::nullopt);
  decoder.biases = {.qkv = true};
  return decoder;
}

DecoderConfig read_qwen3(const Json& config) {
  DecoderConfig decoder = read_qwen(config, 128);
  const bool attention_bias = config["attention_bias"].boolean(false);
  decoder.biases = {.qkv = attention_bias, .output = attention_bias};
  decoder.names.query_norm = "self_attn.q_norm";
  decoder.names.key_norm = "self_attn.k_norm";
  return decoder;
}

DecoderConfig read_phi3(const Json& config) {
  DecoderConfig decoder = read_llama_like(config, {.hidden_size = 3072,
                                                   .mlp_size = 8192,
                                                   .vocabulary = 32064,
                                                   .max_positions = 4096,
                                                   .norm_epsilon = 1e-5F});
  expect_no_biases(config);
  decoder.names.qkv = {"self_attn.qkv_proj"};
  decoder.names.up = {"mlp.gate_up_proj"};
  read_positions(decoder,
                 {.config = config,
                  .default_original_context = 4096,
                  .may_be_partial = true,
                  .yarn_means_long_rope = true},
                 in_every_layer(read_window(config, std::nullopt)));
  return decoder;
}

}  // namespace narrowgauge::families
