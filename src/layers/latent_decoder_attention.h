#pragma once

#include <cstdint>

#include "layers/attention_core.h"
#include "layers/fused_projection.h"
#include "layers/latent_forms.h"
#include "layers/latent_norm.h"
#include "layers/observer.h"
#include "layers/residual_projection.h"

namespace narrowgauge {

/// As `DecoderAttention`, but over a latent cache, to which the queries are always brought.
class LatentDecoderAttention {
 public:
  struct Weights {
    /// Carries the block's norm. It writes the queries' latent vector, if they have one, and then
    /// that of keys and values, followed by the shared channels.
    FusedProjection compression;
    /// Reads the first of those after its norm, or else the hidden states after the block's.
    AdaptedProjection query;
    /// Of the second, on the host.
    Tensor latent_norm;
    ResidualProjection output;
  };

  /// The shapes are taken on trust.
  LatentDecoderAttention(Weights weights, const LatentDefinition& definition);

  /// An equal layer whose weights are in memory of its own.
  [[nodiscard]] LatentDecoderAttention clone() const;

  /// Appends the rows' latent keys to the cache, which must have room for them.
  void forward(Context& context, const Activations& hidden, const LayerBatch& batch) const;

  /// Stops before the last product, and so leaves `hidden` as it is.
  void observe(Context& context, const Activations& hidden, const LayerBatch& batch,
               const Observer& observer) const;

  /// Adds a batch of this shape, or with fewer keys, of which this rank has the rows of `call`.
  void prepare(Preparation& preparation, const BatchShape& shape, const CacheFormat& format,
               const CallShape& call) const;

 private:
  /// Of `Scratch::layer`.
  struct Layout {
    ScratchPlan::Part compressed;
    ScratchPlan::Part queries;
    ScratchPlan::Part latent_keys;
    ScratchPlan::Part rotated_queries;
    ScratchPlan::Part attended;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] Layout layout(std::int64_t rows, DType dtype) const;

  /// In scratch.
  struct Mixing {
    Matrix compressed;
    Matrix mixed;
  };

  [[nodiscard]] Mixing mix(Context& context, const Activations& hidden,
                           const LayerBatch& batch) const;

  /// 0 if the queries are not compressed.
  [[nodiscard]] std::int64_t query_rank() const {
    return compression_.output_columns() - absorption_.sizes().latent_key();
  }

  FusedProjection compression_;
  AdaptedProjection query_;
  LatentNorm latent_norm_;
  Absorption absorption_;
  AttentionCore core_;
  ResidualProjection output_;
};

}  // namespace narrowgauge
