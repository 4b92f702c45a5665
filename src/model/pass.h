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
                       KvCache::Impl& cache, const std::function<void(const Pass&)>& visit);

  /// Adds all that a pass of this shape does before the head.
  static void prepare_blocks(const Model::Impl& model, Preparation& preparation,
                             const KvCache::Impl& cache, const BatchShape& shape);
  static void prepare_head(const Model::Impl& model, Preparation& preparation, Rows rows);

  [[nodiscard]] std::int64_t tokens() const { return hidden_.rows; }

  void embed(const EmbeddingTables& embedding) const;
  void run(const DecoderAttention& attention, std::int64_t cache_layer) const;
  void run(const Mlp& mlp) const;

  /// Writes fp32 logits, and returns how many rows of them.
  [[nodiscard]] std::int64_t run_head(const AdaptedProjection& head, LogitRows wanted,
                                      const Matrix& logits) const;

  // The hidden states, as dense fp32 `[tokens, hidden size]` on the host.
  void read_hidden(const Tensor& destination) const;
  void write_hidden(const Tensor& source) const;

 private:
  Pass(const ModelDescription& model, Context& context, const Chunk& chunk, KvCache::Impl& cache);

  /// With the padding of each row.
  [[nodiscard]] Tensor padded_hidden() const;

  const ModelDescription& model_;
  Context& context_;
  const KvCache::Impl& cache_;
  Activations hidden_;
  /// Its extra words are the tokens, and then the rows at which a sequence's part of the batch
  /// ends.
  DeviceBatch batch_;
  std::int64_t last_row_count_ = 0;
};

}  // namespace narrowgauge
