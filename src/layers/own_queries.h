#pragma once

#include <span>

#include "layers/dispatch.h"
#include "layers/layer_batch.h"
#include "ops/attention.h"

// Attention of only a context rank's queries, to the keys of the whole batch. The problem and the
// operands are the whole batch's, and the mask's extent is `all` or `cross`.
namespace narrowgauge {

/// A relative bias takes `Scratch::prologue`.
void attend_own_queries(Context& context, const Attend::Problem& problem,
                        const Attend::Operands& operands, std::span<const QueryRun> runs);

/// Adds a run of this shape, and one that is shifted by as many tokens.
void prepare_own_queries(Preparation& preparation, const Attend::Problem& problem,
                         std::int64_t bias_reach);

}  // namespace narrowgauge
