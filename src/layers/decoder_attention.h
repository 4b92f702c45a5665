#pragma once

#include <cstdint>
#include <optional>

#include "layers/activations.h"
#include "layers/fused_projection.h"
#include "layers/residual_projection.h"
#include "layers/rope.h"
#include "ops/attention.h"
#include "ops/cache_append.h"

namespace narrowgauge {

struct DecoderAttentionSpec {
  Heads heads;
  std::optional<Rope> rope = {};
  Score score = {};
  Mask mask = {};

  bool operator==(const DecoderAttentionSpec&) const = default;
};

/// The norm of each query head and each key head. The weights are `[head size]`, in any float type.
struct HeadNormWeights {
  HeadNorm norm;
  Tensor query;
  Tensor key;
};

/// The sequences that the rows of a call belong to, and this layer's part of their cache.
struct BatchView {
  BatchShape shape;
  BatchTables tables;
  CachePages cache;
};

/// hidden += output(attention(qkv(hidden))), over a paged cache. `qkv` carries the norm.
class DecoderAttention {
 public:
  DecoderAttention(FusedProjection qkv, ResidualProjection output, DecoderAttentionSpec options,
                   const std::optional<HeadNormWeights>& head_norm = {});

  /// An equal layer whose weights are in memory of its own.
  [[nodiscard]] DecoderAttention clone() const;

  /// Appends the rows' keys and values to the cache, which must have room for them.
  void forward(Context& context, const Activations& hidden, const BatchView& batch) const;

  /// Adds a call of this shape, or with fewer keys.
  void prepare(Preparation& preparation, const BatchShape& batch, DType dtype) const;

 private:
  [[nodiscard]] CacheAppend::Problem append_problem(std::int64_t tokens, DType dtype) const;
  [[nodiscard]] Attend::Problem attention_problem(const BatchShape& batch, DType dtype) const;

  FusedProjection qkv_;
  ResidualProjection output_;
  DecoderAttentionSpec options_;

  // On the device, as fp32.
  std::optional<Tensor> frequencies_;
  std::optional<HeadNormWeights> head_norm_;
};

}  // namespace narrowgauge
