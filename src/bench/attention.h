#pragma once

#include <cstdint>
#include <string>

#include "narrowgauge/context.h"
#include "ops/attention.h"

namespace narrowgauge::bench {

/// Causal attention over a paged cache, for sequences of one length.
struct AttentionCase {
  std::int64_t sequences = 1;
  /// Of each sequence. The keys include the new tokens'.
  std::int64_t new_tokens = 1;
  std::int64_t keys = 1;
  Heads heads;
  DType dtype = DType::bf16;
  /// Forces a kernel by name.
  std::string kernel = {};

  /// Of the queries, keys and values.
  [[nodiscard]] std::int64_t operand_bytes() const {
    const std::int64_t each = new_tokens * heads.query + 2 * keys * heads.key_value;
    return bytes_of(dtype, sequences * each * heads.size);
  }
};

/// The seconds that one call takes, without the pass that stores the keys.
[[nodiscard]] double time_attention(Context& context, const AttentionCase& entry);

}  // namespace narrowgauge::bench
