#include "narrowgauge/attention_layers.h"

#include "core/check.h"
#include "layers/projected_attention.h"

namespace narrowgauge {
namespace {

AttentionOptions as_cross(AttentionOptions options) {
  options.mask.extent = MaskExtent::cross;
  return options;
}

}  // namespace

SelfAttention::SelfAttention(const AttentionOptions& options, const AttentionWeights& weights) {
  require(options.mask.extent != MaskExtent::cross,
          "SelfAttention: the mask's extent is cross, which needs a CrossAttention");
  impl_ = std::make_shared<const ProjectedAttention>(options, weights);
}

const Attention& SelfAttention::attention() const {
  return impl_->attention();
}

void SelfAttention::forward(Context& context, const AttentionStep& step, const LayerInput& x,
                            const Tensor& y, const AttentionCallOptions& options) const {
  impl_->forward(context, step, x, y, options);
}

void SelfAttention::prepare(Context& context, const AttentionLimits& limits) const {
  impl_->prepare(context, limits);
}

CrossAttention::CrossAttention(const AttentionOptions& options, const AttentionWeights& weights)
    : impl_(std::make_shared<const ProjectedAttention>(as_cross(options), weights)) {}

const Attention& CrossAttention::attention() const {
  return impl_->attention();
}

void CrossAttention::store(Context& context, const AttentionStep& step, const LayerInput& encoded,
                           std::span<const AdaptedRows> adapters) const {
  impl_->store(context, step, encoded, adapters);
}

void CrossAttention::forward(Context& context, const AttentionStep& step, const LayerInput& x,
                             const Tensor& y, const AttentionCallOptions& options) const {
  impl_->forward(context, step, x, y, options);
}

void CrossAttention::prepare(Context& context, const AttentionLimits& limits) const {
  impl_->prepare(context, limits);
}

}  // namespace narrowgauge
