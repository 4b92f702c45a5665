// With H = L D Lᵀ and e a channel's errors, its output's squared error is Σ D[j] (Lᵀ e)[j]². Term
// j depends only on the inputs from j on, so they are rounded from the last to the first, each to
// make its own term least. That gives GPTQ's codes from one factorisation, with no inverse.

#include "quantize/methods/gptq.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "layers/dispatch.h"
#include "quantize/methods/clipping.h"
#include "quantize/methods/device_arrays.h"
#include "quantize/methods/factorisation.h"
#include "quantize/methods/scale_search.h"

namespace narrowgauge {
namespace {

/// The reverse of the order in which inputs are rounded.
std::vector<std::int32_t> factor_order(const std::vector<float>& energies, bool act_order) {
  std::vector<std::int32_t> order(energies.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (act_order) {
    std::ranges::stable_sort(order, {}, [&](std::int32_t input) { return energies[input]; });
  }
  return order;
}

float mean_of(const std::vector<float>& values) {
  return static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0) /
                            static_cast<double>(values.size()));
}

/// Rounds one slab. Positions are those of the factor.
struct Sweep {
  Context& context;
  const Tensor& lower;
  const std::int32_t* order;
  const WeightSlab& slab;
  WeightGrid grid;
  /// What a position carries in until it is rounded, and its error from then on.
  Tensor errors;

  /// The errors of all later positions have been carried into these.
  void round(std::int64_t begin, std::int64_t end) const {
    const WeightSpec& spec = slab.spec();
    if (end - begin <= RoundInputs::kMaxCount) {
      const RoundInputs::Problem problem = {.count = end - begin,
                                            .channels = spec.n,
                                            .group_size = spec.group_size(),
                                            .element = spec.element};
      run<RoundInputs>(context, problem,
                       {.inputs = order + begin,
                        .weights = corner_of(slab.values()),
                        .grid = grid,
                        .feedback = corner_of(lower, begin, begin),
                        .errors = corner_of(errors, begin)});
      return;
    }
    const std::int64_t middle = split_of(begin, end);
    round(middle, end);
    run<AddProducts>(context, {.rows = middle - begin, .columns = spec.n, .depth = end - middle},
                     {.left = corner_of(lower, middle, begin),
                      .right = corner_of(errors, middle),
                      .sums = corner_of(errors, begin)});
    round(begin, middle);
  }
};

}  // namespace

struct Gptq::Factor {
  Tensor order;
  Tensor lower;
  /// D, by input: what an error costs once the others have made up for it.
  ErrorMetric costs;
  float damping = 0;

  /// Null if rounding errors broke the factorisation.
  static std::shared_ptr<const Factor> attempt(const InputStatistics& inputs,
                                               const std::vector<std::int32_t>& order, float share,
                                               float mean_energy) {
    Context& context = inputs.context();
    const float damping = share * mean_energy;
    const Tensor matrix = inputs.hessian(order, damping);
    const std::vector<float> pivots = factorise(context, matrix);
    std::vector<float> costs(order.size());
    for (std::size_t position = 0; position < order.size(); ++position) {
      // In exact arithmetic, no pivot is less than the damping.
      if (!std::isfinite(pivots[position]) || pivots[position] <= damping / 2) {
        return nullptr;
      }
      costs[order[position]] = pivots[position];
    }
    return std::make_shared<Factor>(Factor{.order = to_device(context, order),
                                           .lower = matrix,
                                           .costs = {context, costs},
                                           .damping = share});
  }
};

Gptq::Gptq(const InputStatistics& inputs, const GptqOptions& options)
    : context_(&inputs.context()), columns_(inputs.columns()), options_(options) {
  constexpr float kLeastDamping = 1e-6F;
  constexpr float kDampingGrowth = 10;
  require(inputs.detail() == InputStatistics::Detail::hessian,
          "gptq: the statistics must include a Hessian");
  require(kLeastDamping <= options.damping && options.damping <= 1, "gptq: the damping must be ",
          kLeastDamping, " to 1, got ", options.damping);
  const ColumnSummary summary = inputs.summary();
  if (summary.is_blank()) {
    return;
  }

  const std::vector<std::int32_t> order = factor_order(summary.mean_squares, options.act_order);
  float share = damping_share(options.damping, summary.rows, columns_);
  while (!(factor_ = Factor::attempt(inputs, order, share, mean_of(summary.mean_squares)))) {
    require(share < 1, "gptq: the Hessian cannot be factorised, even with ", share,
            " times its mean diagonal added");
    share *= kDampingGrowth;
  }
}

QuantizedWeight Gptq::quantize(const WeightJob& job) const {
  require_columns(job, columns_);
  if (!factor_) {
    return options_.clip ? quantize_clipped(*context_, job) : quantize_nearest(*context_, job);
  }
  const WeightTensors tensors = allocate_tensors(spec_of(job));
  WeightSlab::for_each(*context_, job, [&](WeightSlab& slab) {
    const WeightSlab::Scales scales =
        options_.clip ? search_scales(slab, factor_->costs) : slab.scales_at(1);
    const Sweep sweep = {.context = *context_,
                         .lower = factor_->lower,
                         .order = elements_of<std::int32_t>(factor_->order),
                         .slab = slab,
                         .grid = slab.grid_of(scales),
                         .errors = device_zeros(*context_, slab.values().shape())};
    sweep.round(0, columns_);
    slab.store_codes(scales, tensors);
  });
  return {job.scheme, tensors};
}

float Gptq::damping() const {
  return factor_ ? factor_->damping : options_.damping;
}

}  // namespace narrowgauge
