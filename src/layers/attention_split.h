#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "layers/shares.h"
#include "layers/split_norm.h"
#include "layers/token_exchange.h"
#include "narrowgauge/attention_batch.h"
#include "narrowgauge/attention_options.h"

namespace narrowgauge {

/// The heads of a layer whose weights a tensor rank has. Throws, on every rank alike, unless the
/// heads are sound and all ranks get equally many.
[[nodiscard]] HeadShare tensor_share(const Heads& whole, const Collectives* group);

/// What one rank has of a layer of attention, and the way from the rows that it projects to those
/// that it attends with. Without groups that is the whole layer, and the rows stay as they are.
class AttentionSplit {
 public:
  AttentionSplit(const AttentionOptions& options, Device device);

  [[nodiscard]] const Heads& whole_heads() const { return whole_; }
  /// Those of its own rows.
  [[nodiscard]] const Heads& projected_heads() const { return projected_; }
  /// Those that it attends with, and caches.
  [[nodiscard]] const HeadShare& attended() const { return attended_; }

  /// Whether `begin` applies the norm of queries and keys, since it spans other ranks' heads.
  [[nodiscard]] bool normalises() const { return query_norm_.has_value(); }
  /// Whether only this rank's queries are to attend.
  [[nodiscard]] bool gathers_keys() const { return gathers_keys_; }

  /// The most that this rank, or another, has of so many rows.
  [[nodiscard]] std::int64_t most_rows(std::int64_t all_rows) const;

  /// `owner`, and with tensor ranks which part of it this is, for messages.
  [[nodiscard]] std::string name(std::string_view owner) const;

  // Each throws unless its argument has this layer's group. `owner` begins the message.
  void check_batch(std::string_view owner, const AttentionBatch& batch) const;
  void check_output(std::string_view owner, const Linear& output) const;

  // As in `TokenExchange`.
  [[nodiscard]] std::int64_t bytes(const ExchangeCall& call) const;
  [[nodiscard]] AttentionRows begin(Context& context, const ExchangeCall& call, AttentionRows own,
                                    std::byte* memory) const;
  void finish(Context& context, const ExchangeCall& call, const AttentionRows& own,
              std::byte* memory) const;
  void prepare(Preparation& preparation, const ExchangeCall& call) const;

 private:
  struct Layout {
    ScratchPlan::Part queries;
    ScratchPlan::Part keys;
    ScratchPlan::Part exchanged;
    std::int64_t bytes = 0;
  };

  void split_context(bool latent);
  void set_norms(const QueryKeyNorm& norm, Device device);
  [[nodiscard]] std::int64_t own_rows(const ExchangeCall& call) const;
  [[nodiscard]] Layout layout(const ExchangeCall& call) const;

  Parallel parallel_;
  Heads whole_;
  HeadShare attended_;
  Heads projected_;
  bool gathers_keys_;
  std::shared_ptr<const TokenExchange> exchange_;
  std::optional<SplitNorm> query_norm_;
  std::optional<SplitNorm> key_norm_;
};

}  // namespace narrowgauge
