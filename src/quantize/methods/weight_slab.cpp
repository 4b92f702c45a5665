#include "quantize/methods/weight_slab.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/selection.h"
#include "layers/dispatch.h"
#include "quantize/methods/device_arrays.h"

namespace narrowgauge {
namespace {

/// Channels are transposed a cache line at a time.
constexpr std::int64_t kBand = 16;

/// About what one block's scale costs, in the elements that `Workload` counts.
constexpr std::int64_t kScaleCost = 16;

std::int64_t slab_channels(const WeightSpec& spec) {
  constexpr std::int64_t kElements = std::int64_t{1} << 24;
  constexpr std::int64_t kLeastChannels = 256;
  constexpr std::int64_t kMostChannels = 8192;
  const std::int64_t block_rows = spec.scheme.weights.value().block.rows;
  if (block_rows == Block::kWhole) {
    return spec.n;
  }
  const std::int64_t wanted = round_up(ceil_div(kElements, spec.k), kLeastChannels);
  return round_up(std::min(wanted, kMostChannels), block_rows);
}

/// An odd number of cache lines, so that a column does not fall into a few sets of the cache.
std::int64_t padded(std::int64_t channels) {
  return (ceil_div(channels, kBand) | 1) * kBand;
}

WeightSpec with_channels(WeightSpec spec, std::int64_t channels) {
  spec.n = channels;
  return spec;
}

/// Under QServe's scales, (code - zero) x scale must fit int8. Rounding to nearest never takes a
/// code that does not, but clipping and GPTQ would, so the zero moves until there is none.
float zero_within_int8(const BlockScale& block) {
  return std::min(std::max(block.zero, 7 - std::floor(127 / block.scale)),
                  std::floor(128 / block.scale) - 8);
}

}  // namespace

void WeightSlab::for_each(Context& context, const WeightJob& job,
                          const std::function<void(WeightSlab&)>& visit) {
  const WeightSpec spec = spec_of(job);
  const WeightJob settled = {.weight = with_plain_rows(job.weight),
                             .scheme = job.scheme,
                             .outer_scale = tensor_scale_of(job)};
  const std::int64_t channels = slab_channels(spec);
  for (std::int64_t first = 0; first < spec.n; first += channels) {
    WeightSlab slab(context, settled, first, std::min(first + channels, spec.n));
    visit(slab);
  }
}

WeightSlab::WeightSlab(Context& context, const WeightJob& job, std::int64_t first, std::int64_t end)
    : context_(&context),
      weight_(job.weight),
      first_(first),
      spec_(with_channels(spec_of(job), end - first)),
      groups_(scale_shape(spec_)[1]),
      channel_blocks_(scale_shape(spec_)[0]),
      reaches_(groups_ * channel_blocks_),
      outer_scales_(channel_blocks_, job.outer_scale.value_or(1)),
      values_(Tensor::allocate(DType::f32, {spec_.k, padded(spec_.n)})),
      grid_(context.allocate(DType::f32, {2 * groups_, spec_.n})) {
  load();
  values_ = to_device(context, values_);
  if (format().outer_block == kPerRow) {
    for (std::int64_t block = 0; block < channel_blocks_; ++block) {
      Reach reach;
      for (std::int64_t group = 0; group < groups_; ++group) {
        reach.include(reaches_[group * channel_blocks_ + block]);
      }
      outer_scales_[block] = choose_outer_scale(reach, format());
    }
  }
}

void WeightSlab::load() {
  const std::int64_t size = spec_.group_size();
  const Matrix transposed = corner_of(values_);
  std::vector<Reach> own(groups_ * spec_.n);
  const auto load_band = [&](std::int64_t band) {
    const std::int64_t first = band * kBand;
    std::vector<std::vector<float>> rows;
    for (std::int64_t channel = first; channel < std::min(first + kBand, spec_.n); ++channel) {
      const std::span<const float> row = rows.emplace_back(load_row(weight_, first_ + channel));
      for (std::int64_t input = 0; input < spec_.k; input += size) {
        const auto group = row.subspan(input, std::min(size, spec_.k - input));
        own[input / size * spec_.n + channel] = checked_reach(group, first_ + channel, input);
      }
    }
    for (std::int64_t input = 0; input < spec_.k; ++input) {
      std::ranges::transform(rows, transposed.row<float>(input) + first,
                             [input](const std::vector<float>& row) { return row[input]; });
    }
  };
  parallel_for({.items = ceil_div(spec_.n, kBand), .item_cost = kBand * spec_.k}, load_band);

  parallel_for({.items = groups_, .item_cost = spec_.n}, [&](std::int64_t group) {
    for (std::int64_t channel = 0; channel < spec_.n; ++channel) {
      reaches_[block_of(group, channel)].include(own[group * spec_.n + channel]);
    }
  });
}

std::int64_t WeightSlab::block_of(std::int64_t group, std::int64_t channel) const {
  return group * channel_blocks_ + block_index(channel, format().block.rows);
}

WeightSlab::Scales WeightSlab::scales_at(float ratio) const {
  Scales scales(reaches_.size());
  const auto choose_group = [&](std::int64_t group) {
    for (std::int64_t block = 0; block < channel_blocks_; ++block) {
      const Reach& reach = reaches_[group * channel_blocks_ + block];
      BlockScale& chosen = scales[group * channel_blocks_ + block];
      chosen = choose_block_scale(
          {.positive = reach.positive * ratio, .negative = reach.negative * ratio},
          outer_scales_[block], format());
      if (format().scale_type == DType::u8) {
        chosen.zero = zero_within_int8(chosen);
      }
    }
  };
  parallel_for({.items = groups_, .item_cost = kScaleCost * channel_blocks_}, choose_group);
  return scales;
}

WeightSlab::Level WeightSlab::level_of(const Scales& scales, std::int64_t group,
                                       std::int64_t channel) const {
  const BlockScale& block = scales[block_of(group, channel)];
  const float outer = outer_scales_[block_of(0, channel)];
  // Two tiny scales may have a product of zero.
  const float product = block.scale * outer;
  const float step = product == 0 ? std::numeric_limits<float>::min() : product;
  const bool is_integer = format().zero_points == ZeroPoints::integer;
  return {.step = step, .offset = is_integer ? -block.zero * step : block.zero * outer};
}

WeightGrid WeightSlab::grid_of(const Scales& scales) {
  const Tensor host = Tensor::allocate(DType::f32, grid_.shape());
  const Matrix rows = corner_of(host);
  parallel_for({.items = groups_, .item_cost = kScaleCost * spec_.n}, [&](std::int64_t group) {
    for (std::int64_t channel = 0; channel < spec_.n; ++channel) {
      const Level level = level_of(scales, group, channel);
      rows.row<float>(group)[channel] = level.step;
      rows.row<float>(groups_ + group)[channel] = level.offset;
    }
  });
  context_->copy(host, grid_);
  return {.steps = corner_of(grid_), .offsets = corner_of(grid_, groups_)};
}

std::vector<float> WeightSlab::errors_under(const Scales& scales, const ErrorMetric& metric) {
  const ScoreRounding::Problem problem = {.inputs = spec_.k,
                                          .channels = spec_.n,
                                          .group_size = spec_.group_size(),
                                          .element = spec_.element,
                                          .correlated = metric.is_correlated()};
  const Tensor scores = context_->allocate(DType::f32, {problem.runs(), spec_.n});
  run<ScoreRounding>(*context_, problem,
                     {.weights = corner_of(values_),
                      .grid = grid_of(scales),
                      .metric = metric.on_device(),
                      .scores = corner_of(scores)});

  const Tensor host = to_host(*context_, scores);
  const std::int64_t group_runs = ceil_div(problem.group_size, problem.span());
  std::vector<float> errors(scales.size());
  parallel_for({.items = groups_, .item_cost = group_runs * spec_.n}, [&](std::int64_t group) {
    const std::int64_t end = std::min((group + 1) * group_runs, problem.runs());
    for (std::int64_t index = group * group_runs; index < end; ++index) {
      const auto* run_scores = corner_of(host).row<const float>(index);
      for (std::int64_t channel = 0; channel < spec_.n; ++channel) {
        errors[block_of(group, channel)] += run_scores[channel];
      }
    }
  });
  return errors;
}

void WeightSlab::store_nearest(const Scales& scales, const WeightTensors& tensors) const {
  const std::int64_t size = spec_.group_size();
  parallel_for({.items = spec_.n, .item_cost = spec_.k}, [&](std::int64_t channel) {
    std::vector<float> row = load_row(weight_, first_ + channel);
    for (std::int64_t input = 0; input < spec_.k; input += size) {
      const Level level = level_of(scales, input / size, channel);
      for (float& value : std::span(row).subspan(input, std::min(size, spec_.k - input))) {
        value = (value - level.offset) / level.step;
      }
    }
    store_row(tensors.codes, first_ + channel, row);
  });
  store_scales(scales, tensors);
}

void WeightSlab::store_codes(const Scales& scales, const WeightTensors& tensors) const {
  const Tensor host = to_host(*context_, values_);
  const Matrix transposed = corner_of(host);
  const auto store_band = [&](std::int64_t band) {
    const std::int64_t first = band * kBand;
    std::vector rows(std::min(kBand, spec_.n - first), std::vector<float>(spec_.k));
    for (std::int64_t input = 0; input < spec_.k; ++input) {
      const float* codes = transposed.row<float>(input) + first;
      for (std::vector<float>& row : rows) {
        row[input] = *codes++;
      }
    }
    for (std::int64_t channel = first; const std::vector<float>& row : rows) {
      store_row(tensors.codes, first_ + channel++, row);
    }
  };
  parallel_for({.items = ceil_div(spec_.n, kBand), .item_cost = kBand * spec_.k}, store_band);
  store_scales(scales, tensors);
}

void WeightSlab::store_scales(const Scales& scales, const WeightTensors& tensors) const {
  const std::int64_t first_block = block_index(first_, format().block.rows);
  const auto store_block = [&](std::int64_t block) {
    const auto store = [&](const Tensor& tensor, float BlockScale::*part) {
      std::vector<float> row(groups_);
      for (std::int64_t group = 0; group < groups_; ++group) {
        row[group] = scales[group * channel_blocks_ + block].*part;
      }
      store_row(tensor, first_block + block, row);
    };
    store(tensors.scales.value(), &BlockScale::scale);
    if (tensors.zeros) {
      store(*tensors.zeros, &BlockScale::zero);
    }
  };
  parallel_for({.items = channel_blocks_, .item_cost = kScaleCost * groups_}, store_block);

  if (const std::optional<Block>& outer = format().outer_block) {
    for (std::int64_t channel = 0; channel < spec_.n; ++channel) {
      store_row(tensors.outer_scales.value(), block_index(first_ + channel, outer->rows),
                {&outer_scales_[block_of(0, channel)], 1});
    }
  }
}

}  // namespace narrowgauge
