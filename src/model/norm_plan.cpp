#include "model/norm_plan.h"

#include <span>

namespace narrowgauge {

NormWeights read_norm(const NormPlan& plan, const WeightSource& source) {
  NormWeights weights = {.norm = plan.norm, .weight = source.read_vector(plan.weight)};
  for (float& value :
       std::span(static_cast<float*>(weights.weight.data()), weights.weight.elements())) {
    value += plan.weight_offset;
  }
  if (plan.bias) {
    weights.bias = source.read_vector(*plan.bias);
  }
  return weights;
}

}  // namespace narrowgauge
