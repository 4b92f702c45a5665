#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layers/layer_batch.h"
#include "layers/packed_batch.h"
#include "layers/row_share.h"

namespace narrowgauge {

/// Plans the `QueryRun`s of a context rank: one for the sequences that end among its rows, and one
/// for a sequence that goes on after them. Their tables travel in a `PackedBatch`'s extra room.
class QueryRuns {
 public:
  QueryRuns() = default;
  QueryRuns(PackedBatch& packed, BatchSequences sequences, const AttentionBatchOptions& options);

  /// Tells where the room now is, in device memory.
  void place(const std::int32_t* words);

  /// None is empty.
  [[nodiscard]] std::span<const QueryRun> runs() const { return runs_; }

 private:
  /// A sequence's new tokens, in three parts.
  struct Cut {
    std::int64_t before = 0;
    std::int64_t own = 0;
    std::int64_t after = 0;
  };

  void add_run(PackedBatch& packed, const std::vector<Cut>& cuts, bool goes_on);

  std::int64_t sequences_ = 0;
  std::vector<QueryRun> runs_;
  std::vector<std::int64_t> offsets_;
};

}  // namespace narrowgauge
