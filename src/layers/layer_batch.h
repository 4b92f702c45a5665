#pragma once

#include <cstdint>

#include "ops/mask.h"
#include "ops/paged_cache.h"

namespace narrowgauge {

/// What the new tokens of a batch do with a cache.
enum class BatchForm : std::uint8_t { appending, reading, uncached };

/// What the host knows of a batch.
struct BatchTraits {
  BatchShape shape = {};
  BatchForm form = BatchForm::appending;
  /// Whether any sequence has a prefix.
  bool prefixed = false;
  // As in `Mask`.
  bool padded = false;
  Mask::Custom custom = Mask::Custom::none;
  /// The most that a sequence gave. The table has three in any case.
  int position_axes = 1;
};

/// A batch as one layer sees it: tables in device memory, and the layer's part of the cache.
struct LayerBatch {
  BatchTraits traits = {};
  CacheFormat format = {};
  BatchTables tables = {};
  MaskTables mask = {};
  CachePages cache = {};
};

}  // namespace narrowgauge
