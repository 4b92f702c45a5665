#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "narrowgauge/context.h"
#include "narrowgauge/heads.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge::bench {

/// Causal attention over a paged cache.
struct AttentionCase {
  std::int64_t sequences = 1;
  /// Of each sequence. The keys include the new tokens'.
  std::int64_t new_tokens = 1;
  std::int64_t keys = 1;
  /// Whether `keys` is only the mean, about which the cached lengths are exponentially distributed.
  bool ragged = false;
  Heads heads;
  DType dtype = DType::bf16;
  /// See `CacheFormat`. Codes have scales for each token.
  std::optional<DType> codes = {};
  bool latent = false;
  Math math = Math::exact;
  /// Forces a kernel by name.
  std::string kernel = {};

  /// Of the queries, keys, values and scales.
  [[nodiscard]] std::int64_t operand_bytes() const;
};

/// The seconds that one call takes, without the pass that stores the keys.
[[nodiscard]] double time_attention(Context& context, const AttentionCase& entry);

}  // namespace narrowgauge::bench
