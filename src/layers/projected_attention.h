#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "layers/projection_stage.h"
#include "layers/scratch_plan.h"
#include "layers/split_norm.h"
#include "narrowgauge/attention_layers.h"

namespace narrowgauge {

/// What `SelfAttention` and `CrossAttention` are made of. Its rows lie in `Scratch::model`, since
/// its parts use the areas below.
class ProjectedAttention {
 public:
  ProjectedAttention(const AttentionOptions& options, const AttentionWeights& weights);

  [[nodiscard]] const Attention& attention() const { return attention_; }

  void forward(Context& context, const AttentionStep& step, const LayerInput& x, const Tensor& y,
               const AttentionCallOptions& options) const;

  /// For cross attention.
  void store(Context& context, const AttentionStep& step, const LayerInput& encoded,
             std::span<const AdaptedRows> adapters) const;

  void prepare(Context& context, const AttentionLimits& limits) const;

 private:
  struct Layout {
    ScratchPlan::Part projected;
    ScratchPlan::Part attended;
    ScratchPlan::Part normalised;
    std::int64_t bytes = 0;
  };

  [[nodiscard]] Layout layout(std::int64_t rows, DType dtype) const;

  /// From the outputs of a stage, which end with the keys and values.
  [[nodiscard]] Tensor keys_in(const Tensor& projected) const;
  [[nodiscard]] std::optional<Tensor> values_in(const Tensor& projected) const;

  void check_adapters(std::span<const AdaptedRows> adapted, std::int64_t rows) const;

  Attention attention_;
  /// It gives the queries and, but for cross attention, the keys and values.
  ProjectionStage input_;
  std::optional<ProjectionStage> encoder_;
  ProjectionStage output_;
  std::optional<SplitNorm> inner_norm_;
};

}  // namespace narrowgauge
