#pragma once

#include <functional>
#include <vector>

#include "layers/cache_layer.h"
#include "layers/layer_batch.h"
#include "narrowgauge/attention.h"

// What a preparation has to cover.
namespace narrowgauge {

/// Throws unless the limits are sound, and their cache, if any, has a layer that suits `needs`.
void check_limits(const AttentionLimits& limits, const CacheLayer& needs, const Context& context);

/// An uncached batch may leave the last page of each sequence all but empty.
[[nodiscard]] std::int64_t most_uncached_bytes(const CacheLayer& needs,
                                               const AttentionLimits& limits);

/// One for each size of page that an uncached batch may take.
[[nodiscard]] std::vector<CacheFormat> uncached_formats(const CacheLayer& needs,
                                                        const AttentionLimits& limits);

/// Kernels depend on how tokens are shared out among sequences, so for each number of them this
/// visits the extremes.
void for_each_shape(const AttentionLimits& limits,
                    const std::function<void(const BatchShape&)>& visit);

/// Each mixture of the masks that a batch may bring.
[[nodiscard]] std::vector<BatchTraits> mask_traits(const AttentionLimits& limits);

}  // namespace narrowgauge
