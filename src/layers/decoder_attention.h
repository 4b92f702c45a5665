#pragma once

#include "layers/activations.h"
#include "layers/attention_core.h"
#include "layers/fused_projection.h"
#include "layers/residual_projection.h"

namespace narrowgauge {

/// hidden += output(attention(qkv(hidden))), over a paged cache. `qkv` carries the norm.
class DecoderAttention {
 public:
  DecoderAttention(FusedProjection qkv, ResidualProjection output, const AttentionOptions& options);

  /// An equal layer whose weights are in memory of its own.
  [[nodiscard]] DecoderAttention clone() const;

  /// Appends the rows' keys and values to the cache, which must have room for them.
  void forward(Context& context, const Activations& hidden, const LayerBatch& batch) const;

  /// Adds a call of this shape, or with fewer keys.
  void prepare(Preparation& preparation, const BatchShape& shape, const CacheFormat& format,
               DType dtype) const;

 private:
  FusedProjection qkv_;
  ResidualProjection output_;
  AttentionCore core_;
};

}  // namespace narrowgauge
