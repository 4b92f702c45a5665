#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/mixture_settings.h"
#include "model/families/settings.h"

namespace narrowgauge::families {
namespace {

/// What absent settings stand for, in one version.
struct Version {
  Defaults decoder;
  MixtureDefaults mixture;
  std::int64_t dense_layers = 0;
  std::int64_t shared_experts = 0;
  float routed_factor = 1;
  std::int64_t prediction_layers = 0;
};

void read_latent(const Json& config, DecoderConfig& decoder) {
  const Json key_value_heads = config["num_key_value_heads"];
  key_value_heads.expect(decoder.heads.key_value == decoder.heads.query,
                         concat("equal the ", decoder.heads.query, " attention heads"));

  LatentSpec latent = {.rank = config["kv_lora_rank"].integer({1, Heads::kMaxLatentValues}, 512)};
  const Json shared = config["qk_rope_head_dim"];
  latent.shared = shared.integer(kHeadSize, 64);
  shared.expect(latent.shared % 2 == 0, "be even");
  shared.expect(latent.rank + latent.shared <= Heads::kMaxLatentSize,
                concat("be at most ", Heads::kMaxLatentSize, " less kv_lora_rank"));
  if (!is_null(config, "q_lora_rank")) {
    latent.query_rank = config["q_lora_rank"].integer(kFeatures, 1536);
  }
  decoder.latent = latent;
  decoder.heads.size = config["qk_nope_head_dim"].integer(kHeadSize, 128) + latent.shared;
  decoder.heads.narrow_values = config["v_head_dim"].integer(kHeadSize, 128);

  ModuleNames& names = decoder.names;
  names.qkv = {"self_attn.kv_a_proj_with_mqa"};
  names.key_norm = "self_attn.kv_a_layernorm";
  names.latent_query = latent.query_rank ? "self_attn.q_b_proj" : "self_attn.q_proj";
  names.latent_expansion = "self_attn.kv_b_proj";
  if (latent.query_rank) {
    names.qkv.insert(names.qkv.begin(), "self_attn.q_a_proj");
    names.query_norm = "self_attn.q_a_layernorm";
  }
}

/// YaRN's gain for `mscale_all_dim` applies to all channels of both queries and keys.
double score_gain(const RopeSettings& settings, const Rope& rope) {
  const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling);
  const Json strength = settings.rule()["mscale_all_dim"];
  if (yarn == nullptr || !strength.is_set()) {
    return 1;
  }
  return std::pow(yarn->gain(strength.positive_number()), 2);
}

void read_attention(const Json& config, DecoderConfig& decoder) {
  read_latent(config, decoder);
  const RopeSettings settings = {config};
  expect_absent(config["sliding_window"]);
  read_positions(decoder, settings, in_every_layer(std::nullopt));

  const bool adjacent = read_switch(config, "rope_interleave", true);
  for (DecoderAttentionSpec& attention : decoder.attention) {
    Rope& rope = attention.rope.value();
    rope.pairing = adjacent ? Rope::Pairing::adjacent : Rope::Pairing::halves;
    attention.heads = decoder.heads;
    attention.scale =
        static_cast<float>(score_gain(settings, rope) / std::sqrt(decoder.heads.size));
  }
  const bool attention_bias = config["attention_bias"].boolean(false);
  decoder.biases = {.qkv = attention_bias, .output = attention_bias};
}

void read_experts(const Json& config, const Version& version, DecoderConfig& decoder) {
  MixtureSpec mixture = read_mixture(config, decoder, version.mixture);
  mixture.routing.factor = config["routed_scaling_factor"].positive_number(version.routed_factor);

  const Json frequency = config["moe_layer_freq"];
  frequency.expect(frequency.integer(kLayers, 1) == 1, "be 1");
  const std::int64_t dense_layers =
      config["first_k_dense_replace"].integer({0, kLayers.most}, version.dense_layers);
  std::fill_n(mixture.in_layer.begin(), std::min(dense_layers, decoder.layers), false);

  const std::int64_t usual = is_null(config, "n_shared_experts") ? 0 : version.shared_experts;
  const Json::Range range = {0, kFeatures.most / mixture.expert_size};
  mixture.shared_size = config["n_shared_experts"].integer(range, usual) * mixture.expert_size;
  decoder.mixture = mixture;
  decoder.names.mixture.shared_up = {"shared_experts.gate_proj", "shared_experts.up_proj"};
  decoder.names.mixture.shared_down = "shared_experts.down_proj";
}

/// The blocks that predict further tokens follow the model's own, and serve only to draft.
void pass_over_prediction_layers(const Json& config, const Version& version,
                                 DecoderConfig& decoder) {
  const std::int64_t count = config["num_nextn_predict_layers"]
                                 .or_else(config["num_mtp_layers"])
                                 .integer({0, kLayers.most}, version.prediction_layers);
  for (std::int64_t layer = decoder.layers; layer < decoder.layers + count; ++layer) {
    decoder.names.unused.push_back(concat(decoder.names.blocks, '.', layer, '.'));
  }
}

DecoderConfig read_deepseek(const Json& config, Version version) {
  // Any will do: the heads' size has settings of its own.
  version.decoder.head_size = 64;
  version.mixture.experts_key = "n_routed_experts";
  DecoderConfig decoder = read_llama_like(config, version.decoder);
  read_attention(config, decoder);
  read_experts(config, version, decoder);
  pass_over_prediction_layers(config, version, decoder);
  return decoder;
}

struct GroupDefaults {
  std::optional<std::int64_t> groups = {};
  std::optional<std::int64_t> kept = {};
};

void read_groups(const Json& config, const GroupDefaults& defaults, MixtureSpec& mixture) {
  Routing& routing = mixture.routing;
  const Json groups = config["n_group"];
  routing.groups = groups.integer({1, mixture.experts}, defaults.groups);
  groups.expect(mixture.experts % routing.groups == 0,
                concat("divide the ", mixture.experts, " experts"));
  const std::int64_t group_size = mixture.experts / routing.groups;
  groups.expect(routing.group_rank == GroupRank::best || group_size >= 2,
                "leave two experts in a group, as the sum of the best two ranks it");

  const Json kept = config["topk_group"];
  routing.kept_groups = kept.integer({1, mixture.experts}, defaults.kept);
  kept.expect(routing.kept_groups <= routing.groups,
              concat("be at most n_group, which is ", routing.groups));
  kept.expect(routing.top_k <= routing.kept_groups * group_size,
              concat("keep enough groups of ", group_size, " for the ", routing.top_k,
                     " experts of num_experts_per_tok"));
}

void expect_text(const Json& setting, std::string_view text) {
  setting.expect(setting.text(text) == text, concat("be ", text, " for this model"));
}

}  // namespace

DecoderConfig read_deepseek_v2(const Json& config) {
  DecoderConfig decoder = read_deepseek(config, {.decoder = {.vocabulary = 102400},
                                                 .mixture = {.experts = 64, .expert_size = 1407},
                                                 .shared_experts = 2});
  decoder.biases.mlp = config["mlp_bias"].boolean(false);
  expect_true(config["rope_interleave"]);
  expect_text(config["scoring_func"], "softmax");
  // transformers keeps it and does not apply it, while DeepSeek's code applies it in place of the
  // factor, so its meaning is in doubt.
  expect_false(config["norm_topk_prob"]);

  constexpr auto kMethods =
      std::to_array<Named<bool>>({{"greedy", false}, {"group_limited_greedy", true}});
  if (look_up(kMethods, config["topk_method"], "greedy").value) {
    read_groups(config, {}, decoder.mixture.value());
  }
  return decoder;
}

DecoderConfig read_deepseek_v3(const Json& config) {
  DecoderConfig decoder =
      read_deepseek(config, {.decoder = {.layers = 61,
                                         .hidden_size = 7168,
                                         .mlp_size = 18432,
                                         .vocabulary = 129280,
                                         .max_positions = 4096,
                                         .heads = 128},
                             .mixture = {.experts = 256, .top_k = 8, .expert_size = 2048},
                             .dense_layers = 3,
                             .shared_experts = 1,
                             .routed_factor = 2.5F,
                             .prediction_layers = 1});
  expect_false(config["mlp_bias"]);
  expect_text(config["scoring_func"], "sigmoid");
  expect_text(config["topk_method"], "noaux_tc");

  MixtureSpec& mixture = decoder.mixture.value();
  mixture.routing.score = RouterScore::sigmoid;
  mixture.routing.group_rank = GroupRank::best_two;
  mixture.routing.renormalize = read_switch(config, "norm_topk_prob", true);
  read_groups(config, {.groups = 8, .kept = 4}, mixture);
  decoder.names.mixture.selection_bias = "gate.e_score_correction_bias";
  return decoder;
}

}  // namespace narrowgauge::families
