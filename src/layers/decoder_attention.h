#pragma once

#include "layers/activations.h"
#include "layers/attention_core.h"
#include "layers/fused_projection.h"
#include "layers/observer.h"
#include "layers/residual_projection.h"

namespace narrowgauge {

/// hidden += output(attention(qkv(hidden))), over a paged cache. `qkv` carries the norm.
class DecoderAttention {
 public:
  DecoderAttention(FusedProjection qkv, ResidualProjection output, const AttentionOptions& options);

  /// An equal layer whose weights are in memory of its own.
  [[nodiscard]] DecoderAttention clone() const;

  /// Appends the rows' keys and values to the cache, which must have room for them. Among context
  /// ranks the batch is whole, and `hidden` is this rank's run of its rows.
  void forward(Context& context, const Activations& hidden, const LayerBatch& batch) const;

  /// Stops before the last product, and so leaves `hidden` as it is.
  void observe(Context& context, const Activations& hidden, const LayerBatch& batch,
               const Observer& observer) const;

  /// Adds a batch of this shape, or with fewer keys, of which this rank has the rows of `call`.
  void prepare(Preparation& preparation, const BatchShape& shape, const CacheFormat& format,
               const CallShape& call) const;

 private:
  /// In scratch. The keys are as `qkv_` wrote them.
  struct Mixing {
    Matrix keys;
    Matrix values;
    Matrix mixed;
  };

  [[nodiscard]] Mixing mix(Context& context, const Activations& hidden,
                           const LayerBatch& batch) const;

  FusedProjection qkv_;
  ResidualProjection output_;
  AttentionCore core_;
};

}  // namespace narrowgauge
