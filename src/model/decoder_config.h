#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "layers/rope.h"
#include "ops/attention.h"
#include "ops/matmul.h"

namespace narrowgauge {

/// Where a family keeps its modules. A module's tensors are its ".weight" and ".bias".
struct ModuleNames {
  /// Precedes every name but the head's, unless the checkpoint was saved without its head.
  std::string_view prefix;
  std::string_view token_embedding;
  /// Empty unless positions are learned.
  std::string_view position_embedding = {};
  std::string_view final_norm;
  std::string_view head = "lm_head";

  /// Followed by a block's number, and then by one of the names below.
  std::string_view blocks;
  std::string_view attention_norm;
  /// Three modules, or one that holds them all.
  std::vector<std::string_view> qkv;
  std::string_view attention_output;
  std::string_view mlp_norm;
  /// The gate, if there is one, and then up.
  std::vector<std::string_view> up;
  std::string_view down;
  /// Whether the blocks' weights are stored as `[K, N]`.
  bool transposed = false;

  /// How the names of tensors that are not weights end. Old checkpoints carry them.
  std::vector<std::string_view> buffers = {};
};

/// The one decoder: embedding, pre-norm blocks of attention and MLP, final norm and head. A family
/// is a way to fill this in from config.json.
struct DecoderConfig {
  std::string_view family = {};
  std::int64_t layers = 0;
  std::int64_t hidden_size = 0;
  std::int64_t mlp_size = 0;
  std::int64_t vocabulary = 0;
  std::int64_t max_positions = 0;

  Heads heads = {};
  std::optional<Rope> rope = {};
  float attention_scale = 1;
  /// Whether block i divides the scale by i + 1.
  bool scale_by_depth = false;

  /// A layer norm has a bias; an RMS norm has none.
  Norm norm = {};
  Activation activation = Activation::silu;
  bool attention_bias = false;
  bool mlp_bias = false;
  /// Whether the head and the token embedding may be stored as one tensor.
  bool tied_embeddings = false;

  ModuleNames names = {};
  std::vector<std::int32_t> stop_tokens = {};
};

/// Throws `CheckpointError` for an unknown family, and for settings that would not be honoured.
[[nodiscard]] DecoderConfig read_decoder_config(const Json& config);

}  // namespace narrowgauge
