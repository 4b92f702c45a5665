#include "narrowgauge/attention_shards.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "formats/selection.h"
#include "formats/weight_part.h"
#include "layers/attention_split.h"
#include "layers/head_widths.h"
#include "layers/parameters.h"
#include "narrowgauge/weight_preparation.h"

namespace narrowgauge {
namespace {

/// Among the queries, keys and values side by side.
std::array<Interval, 3> own_features(const Heads& heads, const HeadWidths& widths,
                                     const HeadShare& share) {
  const auto after = [](std::int64_t features, const Interval& own) {
    return Interval{.first = features + own.first, .count = own.count};
  };
  return {
      share.query.times(heads.size), after(widths.queries, share.key_value.times(heads.size)),
      after(widths.queries + widths.keys, share.key_value.times(widths.values / heads.key_value))};
}

/// Of a projection whose outputs are `given` among all features. Empty if the rank has none.
std::optional<WeightAndBias> shard_of(const WeightAndBias& whole, const Interval& given,
                                      std::span<const Interval> own) {
  std::vector<QuantizedWeight> parts;
  Indices outputs;
  for (const Interval& features : own) {
    const std::int64_t first = std::max(features.first, given.first);
    const std::int64_t count = std::min(features.end(), given.end()) - first;
    if (count > 0) {
      const Interval rows = Interval{first, count}.within(given);
      parts.push_back(part_of(whole.weight, {rows, {.count = whole.weight.in_features()}}));
      std::ranges::copy(index_range(rows.first, count, given.count), std::back_inserter(outputs));
    }
  }
  if (parts.empty()) {
    return std::nullopt;
  }
  WeightAndBias shard = {.weight = join(parts)};
  if (whole.bias) {
    shard.bias = take_columns(host_floats(*whole.bias, "shard: a bias", {given.count}), outputs);
  }
  return shard;
}

}  // namespace

std::vector<WeightAndBias> shard_attention_inputs(const AttentionOptions& options,
                                                  std::span<const WeightAndBias> inputs) {
  const HeadShare share = tensor_share(options.heads, options.parallel.tensor.get());
  const HeadWidths widths(options.heads, CacheAppend::Parts::all, options.latent);
  std::int64_t features = 0;
  for (const WeightAndBias& input : inputs) {
    features += input.weight.out_features();
  }
  widths.check_inputs("shard: the whole layer", features);

  const std::array own = own_features(options.heads, widths, share);
  std::vector<WeightAndBias> shards;
  Interval given;
  for (const WeightAndBias& input : inputs) {
    given = {.first = given.end(), .count = input.weight.out_features()};
    if (std::optional<WeightAndBias> shard = shard_of(input, given, own)) {
      shards.push_back(*std::move(shard));
    }
  }
  return shards;
}

QuantizedWeight shard_attention_output(const AttentionOptions& options,
                                       const QuantizedWeight& output) {
  const Heads& heads = options.heads;
  const HeadShare share = tensor_share(heads, options.parallel.tensor.get());
  HeadWidths(heads, CacheAppend::Parts::all, options.latent)
      .check_output("shard: the whole layer", output.in_features());
  const Interval inputs = share.query.times(heads.value_size());
  const std::int64_t unit = activation_unit(output.scheme());
  require(inputs.count % unit == 0 || inputs.count == output.in_features(),
          "shard: the output projection quantizes its inputs in blocks of ", unit,
          ", but a rank's ", share.query.count, " heads give ", inputs.count);
  return part_of(output, {.outputs = {.count = output.out_features()}, .inputs = inputs});
}

}  // namespace narrowgauge
