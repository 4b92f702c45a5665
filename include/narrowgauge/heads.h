#pragma once

#include <cstdint>
#include <optional>

#include "narrowgauge/operations.h"

namespace narrowgauge {

/// Query head h reads key/value head h / group().
struct Heads {
  static constexpr std::int64_t kMaxSize = 256;
  /// Of the keys and the values of a latent cache.
  static constexpr std::int64_t kMaxLatentSize = 576;
  static constexpr std::int64_t kMaxLatentValues = 512;

  std::int64_t query = 1;
  std::int64_t key_value = 1;
  /// Of a query or a key.
  std::int64_t size = 64;
  /// The size of a value and of an output, if that is smaller.
  std::optional<std::int64_t> narrow_values = {};

  [[nodiscard]] std::int64_t group() const { return query / key_value; }
  [[nodiscard]] std::int64_t value_size() const { return narrow_values.value_or(size); }
  bool operator==(const Heads&) const = default;
};

/// The norm of queries, and that of keys.
struct HeadNorm {
  enum class Span : std::uint8_t {
    /// Each head on its own, with parameters `[size]`.
    head,
    /// Each head on its own, with parameters `[heads, size]`.
    distinct_heads,
    /// All heads together, with parameters `[heads, size]`.
    all_heads,
  };

  NormKind kind = NormKind::rms;
  float epsilon = 1e-6F;
  Span span = Span::head;

  bool operator==(const HeadNorm&) const = default;
};

}  // namespace narrowgauge
