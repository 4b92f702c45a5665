#include "quantize/methods/scale_search.h"

namespace narrowgauge {
namespace {

/// `below` ratios under 1 and `above` over it, `step` apart.
struct RatioSteps {
  float step = 0;
  int below = 0;
  int above = 0;
};

std::vector<float> ratios_of(const RatioSteps& steps) {
  std::vector<float> ratios;
  for (int index = -steps.below; index <= steps.above; ++index) {
    if (index != 0) {
      ratios.push_back(1 + static_cast<float>(index) * steps.step);
    }
  }
  return ratios;
}

/// The ranges to try, as multiples of a block's own.
std::vector<float> other_ratios(const Quantization& format) {
  if (format.scale_type == DType::e8m0) {
    return {0.5F, 2};
  }
  switch (format.element) {
    case DType::i4:
      return ratios_of({.step = 0.025F, .below = 20});
    case DType::e2m1:
      // At 1.5 the largest weight lands on 4, and so avoids the wide gap between 4 and 6.
      return ratios_of({.step = 0.0625F, .below = 4, .above = 10});
    case DType::i8:
      return ratios_of({.step = 0.025F, .below = 7});
    default:
      // e4m3 is as fine at any scale, so all that a search can find is a lucky one.
      return ratios_of({.step = 0.025F, .below = 2, .above = 3});
  }
}

}  // namespace

WeightSlab::Scales search_scales(WeightSlab& slab, const ErrorMetric& metric) {
  WeightSlab::Scales best = slab.scales_at(1);
  std::vector<float> least = slab.errors_under(best, metric);
  for (const float ratio : other_ratios(slab.format())) {
    const WeightSlab::Scales scales = slab.scales_at(ratio);
    const std::vector<float> errors = slab.errors_under(scales, metric);
    for (std::size_t block = 0; block < best.size(); ++block) {
      if (errors[block] < least[block]) {
        least[block] = errors[block];
        best[block] = scales[block];
      }
    }
  }
  return best;
}

}  // namespace narrowgauge
