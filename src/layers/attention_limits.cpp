#include "layers/attention_limits.h"

#include <algorithm>

#include "core/check.h"
#include "layers/arguments.h"
#include "layers/dispatch.h"
#include "layers/kv_cache_impl.h"
#include "layers/packed_batch.h"

namespace narrowgauge {

void check_limits(const AttentionLimits& limits, const CacheLayer& needs, const Context& context) {
  check_float(limits.dtype, "prepare: the type of the activations");
  const auto check_count = [](std::string_view name, std::int64_t count, std::int64_t least,
                              std::int64_t most) {
    require(least <= count && count <= most, "prepare: the number of ", name, " must be ", least,
            " to ", most, ", got ", count);
  };
  check_count("rows", limits.rows, 0, Preparation::kMaxRows);
  check_count("sequences", limits.sequences, 1, CacheLedger::kMaxSequences);
  check_count("keys", limits.keys, 0, CacheLedger::kMaxTokens);
  if (limits.cache == nullptr) {
    return;
  }
  const KvCache::Impl& cache = limits.cache->impl();
  cache.check_context("prepare", context);
  cache.check_layer("prepare", limits.layer);
  require(cache.dtype() == limits.dtype, "prepare: the cache is for activations of ", cache.dtype(),
          ", but they are ", limits.dtype);
  check_suits("prepare", cache.layers()[limits.layer], needs);
}

std::int64_t most_uncached_bytes(const CacheLayer& needs, const AttentionLimits& limits) {
  const auto bytes_with = [&](std::int64_t page_tokens, std::int64_t sequences) {
    const std::int64_t pages = limits.rows / page_tokens + std::min(limits.sequences, sequences);
    return LayerLayout(needs, limits.dtype, {.count = pages, .tokens = page_tokens}).bytes();
  };
  return std::max(
      bytes_with(ScratchPageTokens::kSmall, limits.rows),
      bytes_with(ScratchPageTokens::kLarge, ScratchPageTokens::most_sequences(limits.rows)));
}

std::vector<CacheFormat> uncached_formats(const CacheLayer& needs, const AttentionLimits& limits) {
  const auto format_with = [&](std::int64_t page_tokens) {
    return LayerLayout(needs, limits.dtype, {.tokens = page_tokens}).format();
  };
  std::vector<CacheFormat> formats = {format_with(ScratchPageTokens::kSmall)};
  if (ScratchPageTokens::most_sequences(limits.rows) > 0) {
    formats.push_back(format_with(ScratchPageTokens::kLarge));
  }
  return formats;
}

void for_each_shape(const AttentionLimits& limits,
                    const std::function<void(const BatchShape&)>& visit) {
  const std::int64_t keys = limits.keys + limits.rows;
  for (std::int64_t tokens = 1; tokens <= limits.rows; ++tokens) {
    const std::int64_t evenly = ceil_div(tokens, limits.sequences);
    const std::int64_t busy = std::min(tokens, limits.sequences);
    visit({.sequences = 1, .tokens = tokens, .max_new_tokens = tokens, .max_keys = keys});
    if (limits.sequences > 1) {
      visit({.sequences = busy, .tokens = tokens, .max_new_tokens = evenly, .max_keys = keys});
      visit({.sequences = limits.sequences,
             .tokens = std::min(limits.rows, tokens * limits.sequences),
             .max_new_tokens = tokens,
             .max_keys = keys});
    }
  }
}

std::vector<BatchTraits> mask_traits(const AttentionLimits& limits) {
  std::vector<BatchTraits> all;
  const auto add = [&](Mask::Custom custom) {
    all.push_back({.custom = custom});
    if (limits.key_masks) {
      all.push_back({.padded = true, .custom = custom});
    }
  };
  add(Mask::Custom::none);
  if (limits.masks) {
    add(Mask::Custom::all_keys);
  }
  if (limits.trees) {
    add(Mask::Custom::tree);
  }
  return all;
}

}  // namespace narrowgauge
