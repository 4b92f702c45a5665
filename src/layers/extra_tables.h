#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "layers/packed_batch.h"
#include "layers/query_runs.h"
#include "layers/vision_rows.h"
#include "layers/window_shift.h"

namespace narrowgauge {

/// Between padded rows and packed ones, in device memory.
struct PaddedRows {
  std::int64_t padded_tokens = 0;
  /// `[tokens]`: each token's padded row.
  const std::int32_t* padded_rows = nullptr;
  /// `[sequences x padded_tokens]`: each padded row's token, or the number of tokens for none.
  const std::int32_t* packed_rows = nullptr;
};

/// The tables that only some batches have. They travel in a `PackedBatch`'s extra room.
class ExtraTables {
 public:
  struct Source {
    BatchSequences sequences;
    AttentionBatchOptions options;
    bool uncached = false;
    /// Those of the cache that the batch appends to, if any.
    std::span<const CacheLayer> layers;
  };

  ExtraTables() = default;
  ExtraTables(PackedBatch& packed, const Source& source);

  /// Tells where the room now is, in device memory. Only then may the tables be asked for.
  void place(const std::int32_t* words);

  [[nodiscard]] std::optional<PaddedRows> padding() const;
  [[nodiscard]] const std::optional<VisionRows>& vision() const { return vision_; }
  /// Empty unless the batch appends to a cache with this window, and has outgrown it.
  [[nodiscard]] std::optional<WindowShift> window_shift(const Window& window) const;
  /// `[sequences]`, of an uncached batch.
  [[nodiscard]] const std::int32_t* token_counts() const { return words_ + counts_offset_; }
  [[nodiscard]] std::span<const QueryRun> own_queries() const { return own_queries_.runs(); }

 private:
  struct Shift {
    Window window;
    std::int64_t offset = 0;
  };

  void add_padding(PackedBatch& packed, BatchSequences sequences, std::int64_t padded_tokens);
  void add_counts(PackedBatch& packed, BatchSequences sequences);

  BatchShape shape_;
  const std::int32_t* words_ = nullptr;
  std::optional<std::int64_t> padded_tokens_;
  std::int64_t padding_offset_ = 0;
  std::optional<VisionRows> vision_;
  std::int64_t vision_offset_ = 0;
  std::vector<Shift> shifts_;
  std::int64_t counts_offset_ = 0;
  QueryRuns own_queries_;
};

}  // namespace narrowgauge
