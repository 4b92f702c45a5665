#include "quantize/methods/column_scales.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "core/check.h"
#include "core/parallel.h"
#include "formats/selection.h"
#include "quantize/methods/weight_slab.h"

namespace narrowgauge {
namespace {

using Magnitudes = std::vector<float>;

void check_arguments(const InputStatistics& inputs, std::span<const WeightJob> jobs,
                     const ColumnSources& sources) {
  for (const WeightJob& job : jobs) {
    require_columns(job, inputs.columns());
  }
  require(sources.empty() || std::ssize(sources) == inputs.columns(),
          "quantize: there must be a source for each of ", inputs.columns(), " columns, got ",
          sources.size());
}

/// Columns of one source get the largest among them. None stays far below the typical, since its
/// scale would wipe out weights that other text may need.
Magnitudes evened(Magnitudes magnitudes, const ColumnSources& sources) {
  constexpr float kLeastShare = 1.0F / 16;
  std::map<std::int64_t, float> largest;
  for (std::size_t column = 0; column < sources.size(); ++column) {
    largest[sources[column]] = std::max(largest[sources[column]], magnitudes[column]);
  }
  for (std::size_t column = 0; column < sources.size(); ++column) {
    magnitudes[column] = largest[sources[column]];
  }
  const float least = kLeastShare * typical_of(magnitudes);
  for (float& magnitude : magnitudes) {
    magnitude = std::max(magnitude, least);
  }
  return magnitudes;
}

Magnitudes largest_weights(std::span<const WeightJob> jobs, std::int64_t columns) {
  Magnitudes largest(columns);
  for (const WeightJob& job : jobs) {
    const Tensor weight = with_plain_rows(job.weight);
    for (std::int64_t row = 0; row < rows_of(weight); ++row) {
      const std::vector<float> values = load_row(weight, row);
      static_cast<void>(checked_reach(values, row, 0));
      std::ranges::transform(largest, values, largest.begin(), [](float most, float value) {
        return std::max(most, std::abs(value));
      });
    }
  }
  return largest;
}

/// Evenly spaced rows. One exponent is sought for all, which a few hundred settle.
WeightJob sample_of(const WeightJob& job) {
  constexpr std::int64_t kSampleRows = 512;
  const std::int64_t rows = rows_of(job.weight);
  Indices picked(std::min(rows, kSampleRows));
  for (std::int64_t index = 0; index < std::ssize(picked); ++index) {
    picked[index] = index * rows / std::ssize(picked);
  }
  return {.weight = take_rows(with_plain_rows(job.weight), picked), .scheme = job.scheme};
}

/// For each job, the output's squared error if W s is rounded to nearest.
std::vector<double> errors_under(const std::vector<float>& scales, const ErrorMetric& unscaled,
                                 const std::vector<WeightJob>& jobs) {
  const ErrorMetric metric = unscaled.divided_by(scales);
  std::vector<double> totals;
  for (const WeightJob& job : jobs) {
    double& total = totals.emplace_back();
    const WeightJob scaled = {.weight = multiply_columns(job.weight, scales), .scheme = job.scheme};
    WeightSlab::for_each(metric.context(), scaled, [&](WeightSlab& slab) {
      const std::vector<float> errors = slab.errors_under(slab.scales_at(1), metric);
      total = std::accumulate(errors.begin(), errors.end(), total);
    });
  }
  return totals;
}

/// Each weight counts alike. Otherwise the large outputs of q and k would drown those of v.
double relative_loss(const std::vector<double>& errors, const std::vector<double>& plain_errors) {
  double loss = 0;
  for (std::size_t job = 0; job < errors.size(); ++job) {
    loss += errors[job] / std::max(plain_errors[job], std::numeric_limits<double>::min());
  }
  return loss;
}

}  // namespace

std::vector<float> awq_scales(const InputStatistics& inputs, std::span<const WeightJob> jobs,
                              const ColumnSources& sources) {
  constexpr int kSteps = 20;
  check_arguments(inputs, jobs, sources);
  const ColumnSummary summary = inputs.summary();
  std::vector<float> best(inputs.columns(), 1);
  if (summary.is_blank()) {
    return best;
  }

  const Magnitudes magnitudes = evened(summary.mean_magnitudes, sources);
  const float typical = typical_of(magnitudes);
  const ErrorMetric metric = ErrorMetric::of(inputs);
  std::vector<WeightJob> samples;
  std::ranges::transform(jobs, std::back_inserter(samples), sample_of);

  const std::vector<double> plain_errors = errors_under(best, metric, samples);
  double least = relative_loss(plain_errors, plain_errors);
  for (int step = 1; step < kSteps; ++step) {
    std::vector<float> scales = magnitudes;
    for (float& scale : scales) {
      scale = std::pow(scale / typical, static_cast<float>(step) / kSteps);
    }
    const double loss = relative_loss(errors_under(scales, metric, samples), plain_errors);
    if (loss < least) {
      least = loss;
      best = scales;
    }
  }
  return best;
}

std::vector<float> smoothing_scales(const InputStatistics& inputs, std::span<const WeightJob> jobs,
                                    const SmoothingOptions& options) {
  check_arguments(inputs, jobs, options.sources);
  const float strength = options.strength;
  require(0 <= strength && strength <= 1, "smoothquant: the strength must be 0 to 1, got ",
          strength);
  const ColumnSummary summary = inputs.summary();
  std::vector<float> scales(inputs.columns(), 1);
  if (summary.is_blank()) {
    return scales;
  }

  const Magnitudes activations = evened(summary.largest_magnitudes(), options.sources);
  const Magnitudes weights = evened(largest_weights(jobs, inputs.columns()), options.sources);
  for (std::size_t column = 0; column < scales.size(); ++column) {
    scales[column] =
        std::pow(activations[column], strength) / std::pow(weights[column], 1 - strength);
  }
  return scales;
}

Tensor multiply_columns(const Tensor& weight, std::span<const float> scales) {
  require_host_axes(weight, 1, "quantize");
  require(columns_of(weight) == std::ssize(scales), "quantize: there must be a scale for each of ",
          columns_of(weight), " columns, got ", scales.size());
  const Tensor source = with_plain_rows(weight);
  Tensor product = Tensor::allocate(DType::f32, weight.shape());
  parallel_for({.items = rows_of(weight), .item_cost = columns_of(weight)}, [&](std::int64_t row) {
    std::vector<float> values = load_row(source, row);
    std::ranges::transform(values, scales, values.begin(), std::multiplies());
    store_row(product, row, values);
  });
  return product;
}

}  // namespace narrowgauge
