#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "layers/decoder_attention.h"
#include "narrowgauge/moe_options.h"

namespace narrowgauge {

/// One way in which checkpoints keep a block's experts, under "experts.".
struct ExpertLayout {
  /// The gate and up, or one module that holds both.
  std::vector<std::string_view> up;
  std::string_view down;
  /// Whether these are stacks, rather than modules that follow each expert's number.
  bool stacked = false;
  /// Whether float weights are stored as `[K, N]`.
  bool transposed = false;
  /// Whether the gate's rows and up's take turns in their one module, rather than being halves.
  bool interleaved = false;
};

/// Where a family keeps the modules of a mixture of experts.
struct MixtureNames {
  /// What precedes the names below. Here and in `layouts` the usual one comes first.
  std::vector<std::string_view> parents = {"mlp."};
  std::string_view router = "gate";
  /// A tensor.
  std::string_view selection_bias = {};
  std::vector<ExpertLayout> layouts = {
      {.up = {"gate_proj", "up_proj"}, .down = "down_proj"},
      {.up = {"gate_up_proj"}, .down = "down_proj", .stacked = true},
  };
  std::vector<std::string_view> shared_up = {};
  std::string_view shared_down = {};
  std::string_view shared_gate = {};
};

/// Where a family keeps its modules. A module's tensors are its ".weight" and ".bias". An
/// empty name means that the family has no such module.
struct ModuleNames {
  /// What precedes the head's name, and all the others. It depends on the class that saved them.
  struct Root {
    std::string_view body;
    std::string_view head = {};
  };

  /// The usual one first.
  std::vector<Root> roots;
  std::string_view token_embedding;
  std::string_view position_embedding = {};
  std::string_view final_norm;
  std::string_view head = "lm_head";

  /// Followed by a block's number, and then by one of the names below.
  std::string_view blocks;
  std::string_view attention_norm;
  /// Three modules, or one that holds them all. In latent attention, the compressions: that of the
  /// queries, if they have one, and then that of keys and values. The two norms follow those.
  std::vector<std::string_view> qkv;
  std::string_view query_norm = {};
  std::string_view key_norm = {};
  /// What makes the heads' queries in latent attention, and their keys and values.
  std::string_view latent_query = {};
  std::string_view latent_expansion = {};
  /// A tensor.
  std::string_view sinks = {};
  std::string_view attention_output;
  std::string_view attention_output_norm = {};
  std::string_view mlp_norm;
  /// The gate, if there is one, and then up; or one module that holds both.
  std::vector<std::string_view> up;
  std::string_view down;
  std::string_view mlp_output_norm = {};
  MixtureNames mixture = {};
  /// Whether the blocks' weights are stored as `[K, N]`.
  bool transposed = false;

  /// Parts of the names of tensors that are of no use: old buffers, and models of other media.
  std::vector<std::string> unused = {};
};

/// Which projections have a bias.
struct Biases {
  bool qkv = false;
  bool output = false;
  /// Also a shared expert.
  bool mlp = false;
  bool router = false;
  bool experts = false;
};

/// What a block's attention is, less its weights.
struct DecoderAttentionSpec {
  Heads heads;
  std::optional<Rope> rope = {};
  float scale = 1;
  std::optional<float> softcap = {};
  std::optional<std::int64_t> window = {};

  bool operator==(const DecoderAttentionSpec&) const = default;
};

/// Attention whose keys and values are expanded from one latent vector a token.
struct LatentSpec {
  /// If the queries are compressed too.
  std::optional<std::int64_t> query_rank = {};
  std::int64_t rank = 0;
  /// The last channels of a key, which are the same in all heads. Only they rotate.
  std::int64_t shared = 0;
  /// Of the latent vectors' norms.
  float epsilon = 1e-6F;
};

/// The mixture of experts that some blocks have in place of their MLP.
struct MixtureSpec {
  std::int64_t experts = 1;
  std::int64_t expert_size = 0;
  Routing routing = {};
  std::optional<ClampedGate> clamped_gate = {};
  /// 0 if there is no shared expert.
  std::int64_t shared_size = 0;
  /// Whether each block has it.
  std::vector<bool> in_layer = {};
};

/// The one decoder: embedding, blocks of attention and MLP, final norm and head. A family
/// is a way to fill this in from config.json.
struct DecoderConfig {
  std::string_view family = {};
  std::int64_t layers = 0;
  std::int64_t hidden_size = 0;
  std::int64_t mlp_size = 0;
  std::int64_t vocabulary = 0;
  std::int64_t max_positions = 0;

  Heads heads = {};
  /// One for each layer.
  std::vector<DecoderAttentionSpec> attention = {};
  std::optional<LatentSpec> latent = {};
  std::optional<MixtureSpec> mixture = {};

  /// A layer norm has a bias; an RMS norm has none.
  Norm norm = {};
  /// Added to every norm's stored weight.
  float norm_weight_offset = 0;
  Activation activation = Activation::silu;
  bool gated = false;
  Biases biases = {};
  float embedding_scale = 1;
  std::optional<float> logit_softcap = {};
  /// Whether the head and the token embedding may be stored as one tensor.
  bool tied_embeddings = false;

  ModuleNames names = {};
  std::vector<std::int32_t> stop_tokens = {};
};

/// Throws `CheckpointError` for an unknown family, and for settings that would not be honoured.
[[nodiscard]] DecoderConfig read_decoder_config(const Json& config);

}  // namespace narrowgauge
