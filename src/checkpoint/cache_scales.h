#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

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
};

/// Under any producer's names. `attention` is the parent of the key and value projections.
[[nodiscard]] StoredCacheScales read_cache_scales(const TensorFiles& files,
                                                  const std::string& attention, std::int64_t heads);

/// Whether a tensor is one of those, in whatever module.
[[nodiscard]] bool is_cache_scale(std::string_view name);

}  // namespace narrowgauge
