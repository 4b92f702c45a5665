#include "quantize/methods/weight_job.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/scale_choice.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

bool has_tensor_scale(const WeightJob& job) {
  return job.scheme.weights && job.scheme.weights->outer_block == kPerTensor;
}

Reach reach_of(const WeightJob& job) {
  const WeightSpec spec = spec_of(job);
  const Tensor weight = with_plain_rows(job.weight);
  std::vector<Reach> rows(spec.n);
  parallel_for({.items = spec.n, .item_cost = spec.k},
               [&](std::int64_t row) { rows[row] = checked_reach(load_row(weight, row), row, 0); });
  Reach whole;
  for (const Reach& row : rows) {
    whole.include(row);
  }
  return whole;
}

}  // namespace

WeightSpec spec_of(const WeightJob& job) {
  const Tensor& weight = job.weight;
  require(is_float(weight.dtype()) && weight.shape().size() == 2 && weight.device().is_host(),
          "quantize: a weight must be floats [N, K] on the host, got ", weight.dtype(), " ",
          weight.shape(), " on ", weight.device());
  require(job.scheme.weights.has_value(), "quantize: the scheme must quantize its weights, got ",
          job.scheme.name());
  const float outer = job.outer_scale.value_or(1);
  require(std::isfinite(outer) && outer > 0,
          "quantize: an outer scale must be finite and positive, got ", outer);
  const WeightSpec spec = {.scheme = job.scheme,
                           .element = job.scheme.weights->element,
                           .n = rows_of(weight),
                           .k = columns_of(weight)};
  validate(spec);
  return spec;
}

void require_columns(const WeightJob& job, std::int64_t columns) {
  require(spec_of(job).k == columns, "quantize: the statistics are of ", columns,
          " inputs, but the weight is ", job.weight.shape());
}

std::optional<float> tensor_scale_of(const WeightJob& job) {
  if (!has_tensor_scale(job)) {
    return std::nullopt;
  }
  return job.outer_scale ? *job.outer_scale
                         : choose_outer_scale(reach_of(job), job.scheme.weights.value());
}

void share_outer_scale(std::span<WeightJob> jobs) {
  const auto first = std::ranges::find_if(jobs, has_tensor_scale);
  if (first == jobs.end()) {
    return;
  }
  const Quantization format = first->scheme.weights.value();
  Reach reach;
  for (const WeightJob& job : jobs) {
    if (job.scheme.weights == format) {
      reach.include(reach_of(job));
    }
  }
  for (WeightJob& job : jobs) {
    if (job.scheme.weights == format) {
      job.outer_scale = choose_outer_scale(reach, format);
    }
  }
}

}  // namespace narrowgauge
