#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "narrowgauge/mask.h"

namespace narrowgauge {

/// The keys that a new token sees: those that every option lets through.
struct Mask {
  /// `cross` excludes `Custom::tree`.
  using Extent = MaskExtent;

  /// The keys that `MaskTables::custom` has bits for.
  enum class Custom : std::uint8_t {
    none,
    all_keys,
    /// Bit 0 is for the first new token, and cached keys all pass. For windows, sparsity and all of
    /// a `Score`, a new token's index is then the cached length plus its depth, as a query and as
    /// a key. A token sees none that is deeper than itself.
    tree,
  };

  /// The most keys up to the token's own, that one included; 1 to 2^30.
  std::optional<std::int64_t> window = {};
  /// So many of the window's keys, but not all, are the sequence's first instead of its latest.
  std::int64_t sink_tokens = 0;
  Extent extent = Extent::causal;
  std::optional<BlockSparsity> sparsity = {};
  /// Whether there is a `MaskTables::padding`.
  bool padded = false;
  Custom custom = Custom::none;

  /// The window's latest keys.
  [[nodiscard]] std::int64_t sliding_keys() const { return window ? *window - sink_tokens : 0; }

  /// The first of those, for the token with this index in its sequence.
  [[nodiscard]] std::int64_t first_key(std::int64_t index) const {
    return window ? std::max<std::int64_t>(0, index + 1 - sliding_keys()) : 0;
  }

  /// Whether keys may be hidden anywhere, rather than only before and after a run.
  [[nodiscard]] bool has_pattern() const { return sparsity || padded || custom != Custom::none; }

  bool operator==(const Mask&) const = default;
};

/// Bit b of a row is bit `b % 32` of its word `b / 32`.
struct BitRows {
  const std::uint32_t* data = nullptr;
  std::int64_t row_words = 0;

  [[nodiscard]] const std::uint32_t* row(std::int64_t index) const {
    return data + index * row_words;
  }
};

/// What a `Mask` reads, in device memory. A set bit lets its key through.
struct MaskTables {
  /// `[sequences]`. A prefix may be longer than its sequence is yet.
  const std::int32_t* prefix_lengths = nullptr;
  /// A row for each sequence.
  BitRows padding = {};
  /// A row for each new token.
  BitRows custom = {};
  /// `[tokens]`, for a tree. A depth is at most the token's number among its sequence's new ones.
  const std::int32_t* depths = nullptr;
};

}  // namespace narrowgauge
