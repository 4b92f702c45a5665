#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "layers/decoder_attention.h"

namespace narrowgauge {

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
  /// Three modules, or one that holds them all.
  std::vector<std::string_view> qkv;
  std::string_view query_norm = {};
  std::string_view key_norm = {};
  std::string_view attention_output;
  std::string_view attention_output_norm = {};
  std::string_view mlp_norm;
  /// The gate, if there is one, and then up; or one module that holds both.
  std::vector<std::string_view> up;
  std::string_view down;
  std::string_view mlp_output_norm = {};
  /// Whether the blocks' weights are stored as `[K, N]`.
  bool transposed = false;

  /// Parts of the names of tensors that are of no use: old buffers, and models of other media.
  std::vector<std::string_view> unused = {};
};

/// Which projections have a bias.
struct Biases {
  bool qkv = false;
  bool output = false;
  bool mlp = false;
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
