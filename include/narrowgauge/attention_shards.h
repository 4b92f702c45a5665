#pragma once

#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/attention_options.h"
#include "narrowgauge/quantized_weight.h"

// From a whole layer's weights to those of this rank in `options.parallel.tensor`, on the host. No
// value is rounded again.
namespace narrowgauge {

struct WeightAndBias {
  QuantizedWeight weight;
  std::optional<Tensor> bias = {};
};

/// Side by side, the inputs give the queries, keys and values, and so do the results for the rank's
/// heads. A fused projection stays fused.
[[nodiscard]] std::vector<WeightAndBias> shard_attention_inputs(
    const AttentionOptions& options, std::span<const WeightAndBias> inputs);

/// Its `Linear` takes the whole bias, and the group as `input_ranks`.
[[nodiscard]] QuantizedWeight shard_attention_output(const AttentionOptions& options,
                                                     const QuantizedWeight& output);

}  // namespace narrowgauge
