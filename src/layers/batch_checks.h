#pragma once

#include "layers/packed_batch.h"

namespace narrowgauge {

/// Throws unless these make a sound batch. Whether the cache has room is not asked.
void check_batch(BatchForm form, BatchSequences sequences, const CacheLedger* ledger,
                 const AttentionBatchOptions& options);

}  // namespace narrowgauge
