#pragma once

#include <cstdint>
#include <optional>

namespace narrowgauge {

/// Where the keys that a new token sees end.
enum class MaskExtent : std::uint8_t {
  /// With the token's own.
  causal,
  /// With its own or with the sequence's prefix, whichever is later.
  prefix,
  /// With the last new token's.
  all,
  /// With the cached ones: the new tokens are not keys. They then have no place among them, so
  /// this excludes a window, sparsity, logn and a bias.
  cross,
};

struct Window {
  /// The most keys up to the token's own, that one included; 1 to 2^30.
  std::int64_t keys = 0;
  /// So many of them, but not all, are the sequence's first instead of its latest.
  std::int64_t sink_tokens = 0;
  /// Whether tokens are rotated for their rank in the window, as in StreamingLLM, so that sink
  /// tokens never fall further behind than it is long.
  bool shifts_positions = false;
};

/// With tokens in blocks, a query of head h in block I sees block J if I - J < `local_blocks`, or
/// if J + h x `head_step` + 1 is a multiple of `stride`.
struct BlockSparsity {
  /// A multiple of 16.
  std::int32_t block_tokens = 64;
  /// Both 1 or more.
  std::int32_t local_blocks = 16;
  std::int32_t stride = 8;
  /// From 0, which makes all heads alike, to `stride`.
  std::int32_t head_step = 0;

  bool operator==(const BlockSparsity&) const = default;
};

/// A token sees the keys that all of these, and the masks of its batch, let through.
struct MaskOptions {
  MaskExtent extent = MaskExtent::causal;
  std::optional<Window> window = {};
  std::optional<BlockSparsity> sparsity = {};
};

}  // namespace narrowgauge
