#pragma once

#include "quantize/methods/weight_slab.h"

namespace narrowgauge {

/// For each block, the scale under which rounding to nearest costs least, among those for its full
/// range and for other ranges near that.
[[nodiscard]] WeightSlab::Scales search_scales(WeightSlab& slab, const ErrorMetric& metric);

}  // namespace narrowgauge
