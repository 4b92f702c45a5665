#include "layers/expert_projection.h"

#include <utility>

namespace narrowgauge {

std::optional<ExpertProjection> ExpertProjection::build(const PackedWeights::Stack& weights,
                                                        Device device,
                                                        const ProjectionOptions& options) {
  ExpertProjection projection;
  const auto add = [&](const PackedWeights::Stack& stack) {
    std::optional<PackedWeights> packed = PackedWeights::stack(stack, device);
    if (packed) {
      projection.stacks_.emplace_back(std::move(*packed), options);
    }
    return packed.has_value();
  };
  if (add(weights)) {
    return projection;
  }
  for (std::int64_t expert = 0; expert < weights.experts; ++expert) {
    const auto read = [&](std::int64_t) { return weights.read(expert); };
    if (!add({.read = read, .math = weights.math, .allocator = weights.allocator})) {
      return std::nullopt;
    }
  }
  return projection;
}

ExpertProjection ExpertProjection::clone() const {
  ExpertProjection copy = *this;
  for (Projection& stack : copy.stacks_) {
    stack = stack.clone();
  }
  return copy;
}

CallShape ExpertProjection::stack_call(CallShape shape) const {
  const std::int64_t all_experts = shape.rows.all_experts();
  shape.rows.experts /= std::ssize(stacks_);
  shape.rows.other_experts = all_experts - shape.rows.experts;
  return shape;
}

void ExpertProjection::forward(Context& context, const CallShape& shape,
                               const CallOperands& operands) const {
  CallOperands own = operands;
  for (std::size_t index = 0; index < stacks_.size(); ++index) {
    own.ranges = {.starts = operands.ranges.starts + index, .ends = operands.ranges.ends + index};
    stacks_[index].forward(context, stack_call(shape), own);
  }
}

void ExpertProjection::prepare(Preparation& preparation, const CallShape& shape) const {
  std::optional<Matmul::Problem> previous;
  for (const Projection& stack : stacks_) {
    const Matmul::Problem problem = stack.problem(stack_call(shape));
    if (std::exchange(previous, problem) != problem) {
      stack.prepare_call(preparation, problem);
    }
  }
}

KernelChoice ExpertProjection::explain(const CallShape& shape, const Hardware& hardware) const {
  return choose<Matmul>(front().own_product(stack_call(shape)), hardware);
}

}  // namespace narrowgauge
