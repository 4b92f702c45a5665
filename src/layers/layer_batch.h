#pragma once

#include <cstdint>
#include <span>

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

/// Adjacent tokens of a context rank, as a batch of the same sequences whose other tokens all count
/// as cached. The tables are in device memory, and as in `BatchTables`.
struct QueryRun {
  /// Among the whole batch's tokens.
  std::int64_t first = 0;
  std::int64_t tokens = 0;
  std::int64_t max_new_tokens = 0;
  /// By so much each token's index in its sequence is then too large.
  std::int64_t shift = 0;
  const std::int32_t* first_token = nullptr;
  const std::int32_t* cached = nullptr;
};

/// A batch as one layer sees it: tables in device memory, and the layer's part of the cache.
struct LayerBatch {
  BatchTraits traits = {};
  CacheFormat format = {};
  BatchTables tables = {};
  MaskTables mask = {};
  CachePages cache = {};
  /// If the batch has context ranks.
  std::span<const QueryRun> own_queries = {};
};

}  // namespace narrowgauge
