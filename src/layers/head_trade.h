#pragma once

#include <memory>
#include <vector>

#include "layers/shares.h"
#include "layers/token_exchange.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// Ulysses: a rank gives up all heads of its tokens for some heads of all tokens. `shares` are the
/// ranks' parts of `heads`, and may differ in size.
[[nodiscard]] std::shared_ptr<const TokenExchange> head_trade(std::shared_ptr<Collectives> group,
                                                              const Heads& heads, bool latent,
                                                              std::vector<HeadShare> shares);

}  // namespace narrowgauge
