#include "layers/adapted_projection.h"

#include <utility>

namespace narrowgauge {

AdaptedProjection::AdaptedProjection(Projection base, std::optional<LowRankUpdate> update)
    : base_(std::move(base)), update_(std::move(update)) {}

AdaptedProjection AdaptedProjection::clone() const {
  return AdaptedProjection(base_.clone(), update_);
}

void AdaptedProjection::forward(Context& context, const CallShape& shape,
                                const CallOperands& operands) const {
  base_.forward(context, shape, operands);
  if (update_) {
    update_->apply(context, shape, operands);
  }
}

void AdaptedProjection::prepare(Preparation& preparation, const CallShape& shape) const {
  base_.prepare_call(preparation, base_.problem(shape));
  if (update_) {
    update_->prepare(preparation, shape);
  }
}

}  // namespace narrowgauge
