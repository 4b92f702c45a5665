#pragma once

#include <cstdint>
#include <string_view>

#include "core/check.h"
#include "ops/cache_append.h"

namespace narrowgauge {

/// The features of one token, with all heads side by side. Those that a layer lacks are 0.
struct HeadWidths {
  HeadWidths(const Heads& heads, CacheAppend::Parts parts, bool latent) {
    if (parts != CacheAppend::Parts::keys_and_values) {
      queries = heads.query * heads.size;
      attended = heads.query * heads.value_size();
    }
    if (parts != CacheAppend::Parts::queries) {
      keys = heads.key_value * heads.size;
      values = latent ? 0 : heads.key_value * heads.value_size();
    }
  }

  [[nodiscard]] std::int64_t projected() const { return queries + keys + values; }

  // `owner` names the layer or its stream.
  void check_inputs(std::string_view owner, std::int64_t out_features) const {
    require(out_features == projected(), owner, "'s input projections must give ", queries,
            " features of queries, ", keys, " of keys and ", values, " of values, got ",
            out_features, " in all");
  }

  void check_output(std::string_view owner, std::int64_t in_features) const {
    require(in_features == attended, owner, "'s output projection must take ", attended,
            " features, got ", in_features);
  }

  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t values = 0;
  std::int64_t attended = 0;
};

}  // namespace narrowgauge
