#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// A context rank's run of a batch's rows. The last ranks' runs may be short, or empty.
struct RowShare {
  /// Without a group, it has them all.
  RowShare(std::int64_t all_rows, const Collectives* group)
      : most(group != nullptr ? ceil_div(all_rows, group->ranks()) : all_rows),
        first(group != nullptr ? std::min(all_rows, group->rank() * most) : 0),
        count(std::min(most, all_rows - first)) {}

  /// The length of the first rank's run.
  std::int64_t most;
  std::int64_t first;
  std::int64_t count;
};

}  // namespace narrowgauge
