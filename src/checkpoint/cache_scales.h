#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "narrowgauge/dtype.h"

namespace narrowgauge {

class TensorFiles;

/// Calibrated scales that multiply a quantized cache's codes: one, or one for each key/value head.
/// Both are empty if the checkpoint has none.
struct CacheScales {
  std::vector<float> keys = {};
  std::vector<float> values = {};
};

struct StoredCacheScales {
  CacheScales scales = {};
  std::vector<std::string> tensors = {};
  /// What they were calibrated for, if a cache can hold that.
  std::optional<DType> codes = {};
};

/// The codes of a cache as `QuantizationSummary::kv_cache` names it. Producers that store scales
/// and name nothing mean FP8.
[[nodiscard]] std::optional<DType> cache_codes_named(std::string_view name);

/// Under any producer's names. `attention` is the parent of the key and value projections.
[[nodiscard]] StoredCacheScales read_cache_scales(const TensorFiles& files,
                                                  const std::string& attention, std::int64_t heads);

/// Whether a tensor is one of those, in whatever module.
[[nodiscard]] bool is_cache_scale(std::string_view name);

}  // namespace narrowgauge
