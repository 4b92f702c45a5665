#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "narrowgauge/kv_cache.h"
#include "ops/cache_move.h"
#include "ops/paged_cache.h"

namespace narrowgauge {

/// Throws, naming `operation`, unless a cache can have this layer.
void validate(std::string_view operation, const CacheLayer& layer);

/// Throws, naming `operation`, unless `held` has the sizes of `needed`, and keeps its window.
void check_suits(std::string_view operation, const CacheLayer& held, const CacheLayer& needed);

/// How one layer's pages lie in its memory.
class LayerLayout {
 public:
  struct Pages {
    std::int64_t count = 0;
    std::int64_t tokens = 0;
  };

  LayerLayout(const CacheLayer& layer, DType dtype, Pages pages);

  [[nodiscard]] const CacheFormat& format() const { return format_; }
  /// A multiple of 256.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// Scales included.
  [[nodiscard]] std::int64_t token_bytes() const;

  [[nodiscard]] CachePages pages_at(std::byte* memory) const;
  [[nodiscard]] std::vector<CacheMove::Strip> strips_at(std::byte* memory) const;

 private:
  /// Keys, values or the tokens' scales of either: `[pages, heads, page_tokens]` slots.
  struct Plane {
    std::int64_t offset = 0;
    /// 0 if the layer has no such plane.
    std::int64_t slot_bytes = 0;
  };

  [[nodiscard]] std::array<Plane, 4> planes() const {
    return {keys_, values_, key_scales_, value_scales_};
  }

  std::int64_t heads_;
  CacheFormat format_;
  Plane keys_;
  Plane values_;
  /// Calibrated scales are at these offsets too.
  Plane key_scales_;
  Plane value_scales_;
  std::int64_t bytes_ = 0;
};

}  // namespace narrowgauge
