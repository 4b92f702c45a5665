#pragma once

#include <cstdint>
#include <optional>

#include "layers/activations.h"
#include "layers/fused_projection.h"
#include "layers/rope.h"
#include "ops/attention.h"

namespace narrowgauge {

struct AttentionOptions {
  Heads heads;
  /// Multiplies each dot product.
  float scale = 1;
  std::optional<Rope> rope = {};
};

/// The sequences that the rows of a call belong to, and this layer's part of their cache.
struct AttentionBatch {
  BatchShape shape;
  BatchTables tables;
  CachePages cache;
};

/// hidden += output(attention(qkv(hidden))), causal, over a paged cache. `qkv` carries the norm.
class SelfAttention {
 public:
  SelfAttention(FusedProjection qkv, Projection output, const AttentionOptions& options);

  /// An equal layer whose weights are in memory of its own.
  [[nodiscard]] SelfAttention clone() const { return {qkv_.clone(), output_.clone(), options_}; }

  /// Appends the rows' keys and values to the cache, which must have room for them.
  void forward(Context& context, const Activations& hidden, const AttentionBatch& batch) const;

  /// Adds a call of this shape, or with fewer keys.
  void prepare(Preparation& preparation, const BatchShape& batch, DType dtype) const;

 private:
  [[nodiscard]] CacheAppend::Problem append_problem(std::int64_t tokens, DType dtype) const;
  [[nodiscard]] Attention::Problem attention_problem(const BatchShape& batch, DType dtype) const;

  FusedProjection qkv_;
  Projection output_;
  AttentionOptions options_;
  std::optional<Tensor> frequencies_;
};

}  // namespace narrowgauge
