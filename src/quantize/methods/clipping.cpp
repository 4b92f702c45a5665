#include "quantize/methods/clipping.h"

#include "quantize/methods/scale_search.h"

namespace narrowgauge {
namespace {

QuantizedWeight round_under(const ErrorMetric& metric, const WeightJob& job) {
  const WeightTensors tensors = allocate_tensors(spec_of(job));
  WeightSlab::for_each(metric.context(), job, [&](WeightSlab& slab) {
    slab.store_nearest(search_scales(slab, metric), tensors);
  });
  return {job.scheme, tensors};
}

}  // namespace

QuantizedWeight quantize_nearest(Context& context, const WeightJob& job) {
  const WeightTensors tensors = allocate_tensors(spec_of(job));
  WeightSlab::for_each(context, job,
                       [&](WeightSlab& slab) { slab.store_nearest(slab.scales_at(1), tensors); });
  return {job.scheme, tensors};
}

QuantizedWeight quantize_clipped(Context& context, const WeightJob& job) {
  return round_under({context, std::vector<float>(spec_of(job).k, 1)}, job);
}

QuantizedWeight quantize_clipped(const InputStatistics& inputs, const WeightJob& job) {
  require_columns(job, inputs.columns());
  return round_under(ErrorMetric::of(inputs), job);
}

}  // namespace narrowgauge
