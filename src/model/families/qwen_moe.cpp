#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/mixture_settings.h"
#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

DecoderConfig read_qwen_moe(const Json& config, Defaults defaults,
                            const MixtureDefaults& mixture_defaults) {
  defaults.layers = 24;
  defaults.hidden_size = 2048;
  defaults.vocabulary = 151936;
  defaults.max_positions = 32768;
  DecoderConfig decoder = read_llama_like(config, defaults);
  expect_absent(config["dual_chunk_attention_config"]);
  expect_false(config["mlp_bias"]);

  MixtureSpec mixture = read_mixture(config, decoder, mixture_defaults);
  mixture.routing.renormalize = config["norm_topk_prob"].boolean(false);
  const std::int64_t step = config["decoder_sparse_step"].integer(kLayers, 1);
  for (std::int64_t layer = 0; layer < decoder.layers; ++layer) {
    mixture.in_layer[layer] = (layer + 1) % step == 0;
  }
  if (const Json dense = config["mlp_only_layers"]; dense.present()) {
    for (const Json& item : dense.items(kLayers.most)) {
      // A model that was cut short may still list the layers that it had.
      if (const std::int64_t layer = item.integer({0, kLayers.most}); layer < decoder.layers) {
        mixture.in_layer[layer] = false;
      }
    }
  }
  decoder.mixture = mixture;
  return decoder;
}

}  // namespace

DecoderConfig read_qwen2_moe(const Json& config) {
  DecoderConfig decoder =
      read_qwen_moe(config, {.mlp_size = 5632, .heads = 16, .key_value_heads = 16},
                    {.experts_key = "num_experts", .experts = 60, .top_k = 4, .expert_size = 1408});
  decoder.biases = {.qkv = config["qkv_bias"].boolean(true)};

  const std::optional<std::int64_t> window = read_qwen_window(config);
  const std::int64_t early_layers = config["max_window_layers"].integer({0, kLayers.most}, 28);
  const auto slides = [&](std::int64_t layer) {
    return window && layer % 2 == 0 && layer < early_layers;
  };
  read_positions(decoder, {config}, {.window = window, .slides = slides});

  const std::int64_t shared_size =
      config["shared_expert_intermediate_size"].integer({0, kFeatures.most}, 5632);
  decoder.mixture.value().shared_size = shared_size;
  MixtureNames& names = decoder.names.mixture;
  names.shared_up = {"shared_expert.gate_proj", "shared_expert.up_proj"};
  names.shared_down = "shared_expert.down_proj";
  names.shared_gate = "shared_expert_gate";
  return decoder;
}

DecoderConfig read_qwen3_moe(const Json& config) {
  DecoderConfig decoder =
      read_qwen_moe(config, {.mlp_size = 6144, .key_value_heads = 4},
                    {.experts_key = "num_experts", .experts = 128, .top_k = 8, .expert_size = 768});
  const Json shared_size = config["shared_expert_intermediate_size"];
  shared_size.expect(!shared_size.is_set(), "be 0 or absent, as this model has no shared expert");
  const bool attention_bias = config["attention_bias"].boolean(false);
  decoder.biases = {.qkv = attention_bias, .output = attention_bias};
  decoder.names.query_norm = "self_attn.q_norm";
  decoder.names.key_norm = "self_attn.k_norm";
  read_positions(decoder, {config}, in_all_layers_or_none(read_qwen_window(config)));
  return decoder;
}

}  // namespace narrowgauge::families
