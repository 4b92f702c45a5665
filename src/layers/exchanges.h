#pragma once

#include <cstdint>

#include "core/matrix.h"
#include "narrowgauge/context.h"
#include "narrowgauge/parallel.h"

// Collectives on rows of scratch, in a context's stream.
namespace narrowgauge {

/// Rows of one length, which travel with their padding.
struct ExchangedRows {
  Matrix sent;
  Matrix received;
  /// So many come from each rank.
  std::int64_t rows = 0;
};

/// Every rank gets the same rows.
void all_gather_rows(Context& context, Collectives& group, const ExchangedRows& exchanged);

/// Each rank gets rows of its own.
void all_to_all_rows(Context& context, Collectives& group, const ExchangedRows& exchanged);

}  // namespace narrowgauge
