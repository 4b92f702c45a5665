#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/context.h"
#include "narrowgauge/kv_cache.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

struct AttentionBatchOptions {
  /// Rows are `[sequences, padded_tokens]`, and each sequence's tokens come first in its part. By
  /// default they are packed: the sequences' tokens follow each other.
  std::optional<std::int64_t> padded_tokens = {};
  /// The layers' `Parallel::context`. Every rank plans the whole batch, and its calls then take a
  /// run of the rows. Runs have ceil(rows / ranks) each, while the rows last.
  std::shared_ptr<Collectives> context_ranks = {};
};

/// The sequences that the rows of a step belong to. It is planned once on the host and uploaded in
/// the context's stream, and then serves every layer, until its cache next changes. If planning
/// throws, every sequence holds what it held. Immutable; copies share the tables.
class AttentionBatch {
 public:
  /// A sequence's place in a cache whose pages the caller hands out.
  struct PageList {
    /// The tokens before the new ones.
    std::int64_t cached = 0;
    /// Enough for those and, when appending, for the new ones.
    std::span<const std::int32_t> pages = {};
  };

  /// Its keys are its cached tokens and then, unless the batch only reads, its new ones. All that
  /// the spans show is on the host, and is copied.
  struct Sequence {
    /// Its number in the cache, if there is one.
    std::int64_t index = 0;
    /// New tokens, perhaps none.
    std::int64_t tokens = 0;
    /// Dynamic RoPE and LongRoPE depend on the sequence's length, which is the larger of this and
    /// the length with the new tokens.
    std::int64_t planned_length = 0;
    /// `[axes, tokens]` for the rotation, with up to three axes. One axis stands for all. By
    /// default, a token's position is its index in the sequence.
    std::span<const std::int32_t> positions = {};
    /// For a prefix mask: so many first keys are seen by every token.
    std::int64_t prefix_length = 0;
    /// `[keys]`. A zero hides its key, as padding.
    std::span<const std::uint8_t> key_mask = {};
    /// `[tokens, keys]`. A zero hides its key from its token.
    std::span<const std::uint8_t> mask = {};
    /// The same as `[tokens, ceil(keys / 32)]`, with key j at bit `j % 32` of word `j / 32`.
    std::span<const std::uint32_t> packed_mask = {};
    /// `[tokens]`, for a draft tree: an earlier new token, or -1 to follow the cached ones. A token
    /// sees those, its ancestors and itself, and stands where it would if it had no siblings.
    std::span<const std::int32_t> parents = {};
    /// `[tokens]`. Where it is not zero, a layer that has projections for vision uses those.
    std::span<const std::uint8_t> vision = {};
    /// In place of `index`. The cache must have no windows, and hold no sequence of its own.
    std::optional<PageList> page_list = {};
  };

  using Sequences = std::vector<Sequence>;

  /// Lengthens the sequences of the cache, for every layer to store the new tokens' keys and
  /// values. It may name each once.
  [[nodiscard]] static AttentionBatch appending(Context& context, KvCache& cache,
                                                const Sequences& sequences,
                                                const AttentionBatchOptions& options = {});

  /// For cross attention: the new tokens are only queries. Beams may name the same sequence.
  [[nodiscard]] static AttentionBatch reading(Context& context, const KvCache& cache,
                                              const Sequences& sequences,
                                              const AttentionBatchOptions& options = {});

  /// For encoders: the new tokens are the only keys, and are not kept.
  [[nodiscard]] static AttentionBatch uncached(Context& context, const Sequences& sequences,
                                               const AttentionBatchOptions& options = {});

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t sequences() const;
  /// New tokens, in all.
  [[nodiscard]] std::int64_t tokens() const;
  /// Those and any padding, or with `context_ranks`, this rank's run of them.
  [[nodiscard]] std::int64_t rows() const;
  /// Where that run begins.
  [[nodiscard]] std::int64_t first_row() const;

  class Impl;
  /// For the library's own use.
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  explicit AttentionBatch(std::shared_ptr<const Impl> impl);

  std::shared_ptr<const Impl> impl_;
};

}  // namespace narrowgauge
