#include "model/norm_plan.h"

namespace narrowgauge {

NormWeights read_norm(const NormPlan& plan, const WeightSource& source) {
  NormWeights weights = {.norm = plan.norm, .weight = source.read_vector(plan.weight)};
  if (plan.bias) {
    weights.bias = source.read_vector(*plan.bias);
  }
  return weights;
}

}  // namespace narrowgauge
