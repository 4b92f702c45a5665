#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "layers/activations.h"
#include "layers/router.h"

// Choosing among the hidden states of all calibration tokens, for layers that take each token on
// its own.
namespace narrowgauge {

/// Rows of the hidden states.
using TokenRows = std::vector<std::int32_t>;

/// Up to `count` of `total`, evenly spread.
[[nodiscard]] TokenRows spread_rows(std::int64_t count, std::int64_t total);

/// Copies out those rows of `[rows, columns]`, a chunk at a time.
void for_each_chunk(Context& context, const Activations& hidden, std::int64_t columns,
                    const TokenRows& rows, const std::function<void(const Activations&)>& visit);

/// Those that the router sends to each expert. It has no shared gate.
[[nodiscard]] std::vector<TokenRows> rows_by_expert(Context& context, const Activations& hidden,
                                                    const Router& router);

}  // namespace narrowgauge
