#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "narrowgauge/attention.h"
#include "narrowgauge/linear.h"

namespace narrowgauge {

/// A projection to a latent vector, and the weight of that vector's RMS norm, on the host.
struct Compression {
  Linear down;
  Tensor norm;
};

/// A key has channels of its own head, and then channels that all heads share. So has a query. All
/// sizes follow from the shapes.
struct LatentWeights {
  /// `q_a_proj` and `q_a_layernorm`.
  std::optional<Compression> query_compression = {};
  /// `q_b_proj`, or without those, `q_proj`.
  Linear query;
  /// `kv_a_proj_with_mqa` and `kv_a_layernorm`. The shared channels follow the latent vector.
  Compression key_value_compression;
  /// `kv_b_proj`: for each head, the rows of its own key channels and then those of its value.
  QuantizedWeight key_value_up;
  Linear output;
};

struct LatentOptions {
  std::int64_t heads = 1;
  /// Of the shared channels, from which `first_channel` counts.
  std::optional<Rope> rope = {};
  /// Of both norms.
  float epsilon = 1e-6F;
  /// The usual scale is that of a head's whole query. With YaRN, DeepSeek multiplies it by the
  /// square of `gain(mscale_all_dim)`.
  ScoreOptions score = {};
  MaskOptions mask = {};
  /// The float type that `key_value_up` is decoded to, best that of the activations. By default it
  /// is the weight's own or, if that is quantized, fp32 on a CPU and bf16 on a GPU.
  std::optional<DType> dtype = {};
  /// With tensor ranks, `query`, `key_value_up` and `output` are those of this rank's heads.
  Parallel parallel = {};
};

/// DeepSeek's multi-head latent attention, which caches only a token's latent vector and shared
/// channels. Whole prompts expand those to keys and values for each head. In any other batch, and
/// over a quantized cache, queries are brought to the latent vectors instead. Immutable; copies
/// share their weights.
class LatentAttention {
 public:
  LatentAttention(const LatentWeights& weights, const LatentOptions& options);

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t in_features() const;
  [[nodiscard]] std::int64_t out_features() const;

  /// What it needs of a `KvCache`. Codes and their scales may be added.
  [[nodiscard]] CacheLayer cache_layer() const;

  /// `x` and `y` hold the rows of an appending or uncached batch, in one float type.
  void forward(Context& context, const AttentionStep& step, const Tensor& x, const Tensor& y) const;

  /// See `Attention::prepare`.
  void prepare(Context& context, const AttentionLimits& limits) const;

 private:
  class Impl;
  std::shared_ptr<const Impl> impl_;
};

/// What turns a latent vector into each head's own key channels, and into its value.
struct LatentExpansion {
  /// fp32 `[heads, key channels, rank]`.
  Tensor keys;
  /// fp32 `[heads, value size, rank]`.
  Tensor values;
};

/// Decodes and splits a `kv_b_proj`, on the host.
[[nodiscard]] LatentExpansion split_key_value_up(const QuantizedWeight& weight, std::int64_t heads,
                                                 std::int64_t key_channels);

}  // namespace narrowgauge
