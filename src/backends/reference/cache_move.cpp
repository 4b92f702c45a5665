#include <algorithm>

#include "backends/reference/kernels.h"

namespace narrowgauge::reference {

void compute(const CacheMove::Problem& problem, const CacheMove::Operands& operands,
             int /*threads*/) {
  for (const CacheMove::Move& move : std::span(operands.moves, problem.moves)) {
    for (const CacheMove::Strip& strip : std::span(operands.strips, problem.strips)) {
      std::copy_n(move.source.in(strip), move.slots * strip.slot_bytes, move.destination.in(strip));
    }
  }
}

}  // namespace narrowgauge::reference
