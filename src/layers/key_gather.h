#pragma once

#include <memory>

#include "layers/token_exchange.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// A rank gets the keys and values of all tokens, and keeps its own queries. The other ranks'
/// queries are zeros, which need not attend; see layers/own_queries.h.
[[nodiscard]] std::shared_ptr<const TokenExchange> key_gather(std::shared_ptr<Collectives> group,
                                                              const Heads& heads, bool latent);

}  // namespace narrowgauge
