#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/mixture_settings.h"
#include "model/families/settings.h"

namespace narrowgauge::families {

DecoderConfig read_mixtral(const Json& config) {
  DecoderConfig decoder = read_llama_like(
      config,
      {.mlp_size = 14336, .max_positions = 131072, .key_value_heads = 8, .norm_epsilon = 1e-5F});
  expect_no_biases(config);
  read_positions(decoder, {.config = config, .default_base = 1e6F},
                 in_all_layers_or_none(read_window(config, std::nullopt)));

  MixtureSpec mixture =
      read_mixture(config, decoder, {.experts_key = "num_local_experts", .experts = 8, .top_k = 2});
  expect_true(config["norm_topk_prob"]);
  mixture.routing.renormalize = true;
  decoder.mixture = mixture;

  MixtureNames& names = decoder.names.mixture;
  names.parents = {"block_sparse_moe.", "mlp."};
  names.layouts.insert(names.layouts.begin(), {.up = {"w1", "w3"}, .down = "w2"});
  return decoder;
}

}  // namespace narrowgauge::families
