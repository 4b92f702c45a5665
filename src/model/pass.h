#pragma once

#include <cstdint>
#include <functional>

#include "layers/packed_batch.h"
#include "model/chunk.h"
#include "model/model_impl.h"

namespace narrowgauge {

/// One chunk on its way through the layers. Its hidden states and its tables are in the context's
/// scratch, so a context has one pass at a time.
class Pass {
 public:
  /// Calls `visit` on each chunk of a sound batch in turn, once the cache has grown for that chunk.
  /// If either throws, the growth is undone.
  static void for_each(const ModelDescription& model, Context& context, const Batch& batch,
                       KvCache::Impl& cache, const std::function<void(const Pass&)>& visit,
                       const PassRanks& ranks = {});

  /// Adds all that a pass of this shape does before the head.
  static void prepare_blocks(const Model::Impl& model, Preparation& preparation,
                             const KvCache::Impl& cache, const BatchShape& shape);
  static void prepare_head(const Model::Impl& model, Preparation& preparation, Rows rows);

  [[nodiscard]] std::int64_t tokens() const { return hidden_.rows; }

  void embed(const EmbeddingTables& embedding) const;
  void run(const BlockAttention& attention, std::int64_t cache_layer) const;
  void run(const BlockMlp& mlp) const;

  /// Leaves the hidden states as they are.
  void observe(const BlockAttention& attention, std::int64_t cache_layer,
               const Observer& observer) const;

  /// Also returns the experts that each token got, as i32 `[tokens, top_k]` on the host.
  [[nodiscard]] Tensor run_and_read_routes(const RoutedMlp& mixture) const;

  [[nodiscard]] std::int64_t logit_rows(LogitRows wanted) const {
    return wanted == LogitRows::all ? tokens() : last_row_count_;
  }

  /// Writes fp32 logits.
  void run_head(const AdaptedProjection& head, LogitRows wanted, const Matrix& logits) const;

  /// Of the whole pass, from the embedding to these logits.
  [[nodiscard]] StepReplays::Form form(LogitRows wanted, const Matrix& logits) const;

  // The hidden states, as dense fp32 `[tokens, hidden size]` on the host.
  void read_hidden(const Tensor& destination) const;
  void write_hidden(const Tensor& source) const;

  /// The hidden states where they are, with the padding of each row.
  [[nodiscard]] Tensor padded_hidden() const;

 private:
  Pass(const ModelDescription& model, Context& context, const Chunk& chunk, KvCache::Impl& cache,
       const PassRanks& ranks);

  /// What this rank takes through the blocks.
  [[nodiscard]] Activations own_hidden() const;
  /// Brings the other ranks' rows up to date.
  void join_hidden() const;

  const ModelDescription& model_;
  Context& context_;
  const KvCache::Impl& cache_;
  const PassRanks& ranks_;
  Activations hidden_;
  /// Its extra words are the tokens, then the rows at which a sequence's part of the batch ends,
  /// and then the picks of a split vocabulary.
  DeviceBatch batch_;
  std::int64_t last_row_count_ = 0;
};

}  // namespace narrowgauge
