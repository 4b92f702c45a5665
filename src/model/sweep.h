#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "model/pass.h"
#include "model/plan.h"

namespace narrowgauge {

using TokenSequences = std::vector<std::vector<std::int32_t>>;

/// Takes many sequences through a model, a block at a time, so that the model need not fit in
/// memory. It keeps their hidden states on the device, and the cache of one sequence in one block.
class Sweep {
 public:
  /// Rows of one sequence.
  struct Span {
    std::int64_t sequence = 0;
    std::int64_t first = 0;
    std::int64_t tokens = 0;
  };

  using Visit = std::function<void(const Pass&)>;

  /// Checks and embeds the sequences. The context is on the plan's device, and outlives the sweep.
  Sweep(const DecoderPlan& plan, Context& context, TokenSequences sequences);

  [[nodiscard]] const TokenSequences& sequences() const { return sequences_; }
  [[nodiscard]] std::int64_t tokens() const { return first_rows_.back(); }

  /// Builds a block, takes all sequences through it, and drops it.
  void run_block(const BlockPlan& block, const WeightSource& source);

  /// Calls `visit` on each chunk of each sequence, in order, and keeps what it makes of the hidden
  /// states. The cache has this one layer.
  void advance(const Visit& visit, const CacheLayer& cache = {});

  /// The same, but the hidden states stay as they were.
  void rehearse(const Visit& visit, const CacheLayer& cache = {}) const;

  /// The hidden states of all sequences, one after another.
  [[nodiscard]] Activations hidden() const;

  /// The same where they are, padding included, to be saved or restored.
  [[nodiscard]] const Tensor& states() const { return states_; }

  /// Those of one sequence, as fp32 `[tokens, hidden size]` on the host.
  [[nodiscard]] Tensor read_hidden(std::int64_t sequence) const;

  /// As fp32 `[tokens, vocabulary]` on the host. `build_projection` makes the head.
  [[nodiscard]] Tensor read_logits(const AdaptedProjection& head, const Span& span) const;

 private:
  /// A pass, and the rows of `states_` that it starts from.
  using VisitRows = std::function<void(const Pass&, const Tensor&)>;

  [[nodiscard]] Span whole(std::int64_t sequence) const;
  [[nodiscard]] KvCache make_cache(const CacheLayer& layer, std::int64_t tokens) const;
  void for_each_pass(const Span& span, KvCache& cache, const VisitRows& visit) const;
  void for_each_pass(const CacheLayer& layer, const VisitRows& visit) const;

  ModelDescription model_;
  Context& context_;
  TokenSequences sequences_;
  /// Of each sequence in `states_`, and then their number.
  std::vector<std::int64_t> first_rows_;
  /// In the activations' type, with rows padded as a pass has them.
  Tensor states_;
};

}  // namespace narrowgauge
