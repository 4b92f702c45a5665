#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/mixture_settings.h"
#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

Json usual_rope() {
  return Json::parse(R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                         "original_max_position_embeddings": 4096})",
                     "gpt-oss's defaults");
}

}  // namespace

DecoderConfig read_gpt_oss(const Json& config) {
  DecoderConfig decoder = read_llama_like(config, {.layers = 36,
                                                   .hidden_size = 2880,
                                                   .mlp_size = 2880,
                                                   .vocabulary = 201088,
                                                   .max_positions = 131072,
                                                   .heads = 64,
                                                   .key_value_heads = 8,
                                                   .head_size = 64,
                                                   .norm_epsilon = 1e-5F});
  config["hidden_act"].expect(decoder.activation == Activation::silu, "be silu");
  const bool attention_bias = config["attention_bias"].boolean(true);
  decoder.biases = {
      .qkv = attention_bias, .output = attention_bias, .router = true, .experts = true};
  decoder.names.sinks = "self_attn.sinks";

  const std::optional<std::int64_t> window = read_window(config, 128);
  const auto slides = [&](std::int64_t layer) { return window && layer % 2 == 0; };
  read_positions(decoder,
                 {.config = config,
                  .parameters = config["rope_parameters"].or_else(usual_rope()),
                  .default_base = 150000},
                 {.window = window, .slides = slides});

  MixtureSpec mixture = read_mixture(
      config, decoder, {.experts_key = "num_local_experts", .experts = 128, .top_k = 4});
  mixture.routing.renormalize = true;
  const ClampedGate usual;
  mixture.clamped_gate = ClampedGate{.limit = config["swiglu_limit"].positive_number(usual.limit),
                                     .alpha = config["swiglu_alpha"].positive_number(usual.alpha)};
  decoder.mixture = mixture;

  MixtureNames& names = decoder.names.mixture;
  names.router = "router";
  // Quantizers that work on linear modules first take the stacks apart.
  names.layouts = {{.up = {"gate_up_proj"},
                    .down = "down_proj",
                    .stacked = true,
                    .transposed = true,
                    .interleaved = true},
                   {.up = {"gate_proj", "up_proj"}, .down = "down_proj"}};
  return decoder;
}

}  // namespace narrowgauge::families
