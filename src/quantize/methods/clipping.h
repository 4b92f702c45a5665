#pragma once

#include "narrowgauge/quantized_weight.h"
#include "quantize/methods/input_statistics.h"
#include "quantize/methods/weight_job.h"

// Rounding to nearest, under the scales that a search over each block's range finds best. The full
// range is among the candidates.
namespace narrowgauge {

/// No search: each block's full range.
[[nodiscard]] QuantizedWeight quantize_nearest(Context& context, const WeightJob& job);

/// Minimises the squared error of the weights.
[[nodiscard]] QuantizedWeight quantize_clipped(Context& context, const WeightJob& job);

/// Minimises the error of the output, as far as the statistics tell it: with a Hessian this is
/// AWQ's clipping. With blank statistics it is the function above.
[[nodiscard]] QuantizedWeight quantize_clipped(const InputStatistics& inputs, const WeightJob& job);

}  // namespace narrowgauge
