#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "narrowgauge/kv_cache.h"
#include "narrowgauge/linear.h"

namespace narrowgauge {

/// One matrix product of a model, as it runs: q, k and v are one, as are gate and up, unless
/// their formats keep them apart.
struct ProjectionDescription {
  /// "qkv", "output", "gate_up" or "up", "down", "head". One of several that are kept apart
  /// has the names of its modules: "q_proj+k_proj". docs/models.md lists those of latent attention
  /// and of experts.
  std::string name;
  /// How many of them the model has, each expert's counted.
  std::int64_t count = 1;
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  Scheme scheme;
  /// The type of the codes, or of the weight if the scheme leaves it unquantized.
  DType element = DType::f32;
  /// Of one, packed for the model's device.
  std::int64_t bytes = 0;
  /// The kernel that it gets for so many tokens, together with its norm and activation.
  std::function<KernelChoice(std::int64_t rows, const Hardware& hardware)> explain;
};

/// What a model is, and what loading makes of it.
struct ModelDescription {
  /// The family, as `model_type` in config.json names it: "llama".
  std::string architecture;
  std::int64_t parameters = 0;
  std::int64_t layers = 0;
  std::int64_t hidden_size = 0;
  std::int64_t query_heads = 0;
  std::int64_t key_value_heads = 0;
  std::int64_t head_size = 0;
  /// Of a block that has a mixture of experts; both are 0 if none has.
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  std::int64_t vocabulary = 0;
  /// The most tokens that one sequence may hold.
  std::int64_t max_context = 0;
  /// The end-of-text tokens of generation_config.json and config.json.
  std::vector<std::int32_t> stop_tokens;

  Device device;
  /// Of activations, and of a cache without codes.
  DType dtype = DType::f32;
  DType checkpoint_dtype = DType::f32;
  std::vector<ProjectionDescription> projections;
  /// Packed projections and embedding tables.
  std::int64_t weight_bytes = 0;
  /// The part of them that generating one token reads.
  std::int64_t weight_bytes_per_token = 0;
  /// One for each block.
  std::vector<CacheLayer> cache_layers;
  /// In all of them, for a token that is within their windows.
  std::int64_t cache_bytes_per_token = 0;
  /// The codes that the checkpoint's KV scales are for, if it has any that a cache can take.
  std::optional<DType> checkpoint_cache_codes = {};

  /// Why `device` was chosen, as a clause: "no GPU can be used: ...". Empty if it was asked for.
  std::string device_reason;
  /// What was odd about the checkpoint, but no obstacle.
  std::vector<std::string> warnings;
  /// The checkpoint's tensors that the model has no place for. One warning names the first few.
  std::vector<std::string> unused_tensors;
};

}  // namespace narrowgauge
