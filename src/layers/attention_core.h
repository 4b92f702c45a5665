#pragma once

#include <cstdint>
#include <optional>

#include "layers/attention_split.h"
#include "layers/dispatch.h"
#include "layers/idle_heads.h"
#include "layers/layer_batch.h"
#include "narrowgauge/attention_options.h"
#include "ops/attention.h"
#include "ops/cache_append.h"

namespace narrowgauge {

/// The options of attention, checked and with their tables on a device. Every layer that attends
/// is made of its two steps. Their rows are packed, and are taken on trust.
class AttentionCore {
 public:
  /// As in `CacheAppend`.
  struct AppendRows {
    Matrix queries = {};
    Matrix keys = {};
    Matrix values = {};
    Matrix prepared_queries = {};
  };

  /// As in `Attend`.
  struct AttendRows {
    Matrix prepared_queries;
    Matrix output;
    float* log_sums = nullptr;
  };

  AttentionCore(const AttentionOptions& options, Device device);

  /// Those that this rank attends with and caches, and that the two steps' rows have.
  [[nodiscard]] const Heads& heads() const { return heads_; }
  /// Those that its own tokens have, before `split().begin` and after `split().finish`.
  [[nodiscard]] const Heads& projected_heads() const { return split_.projected_heads(); }
  [[nodiscard]] const AttentionSplit& split() const { return split_; }
  [[nodiscard]] const Mask& mask() const { return mask_; }

  /// Throws unless the options can honour all that a batch asks for.
  void check(const BatchTraits& batch) const;

  // These two read only the batch's traits and format.
  [[nodiscard]] CacheAppend::Problem append_problem(
      const LayerBatch& batch, DType dtype,
      CacheAppend::Parts parts = CacheAppend::Parts::all) const;
  /// One that merges leaves the learned sinks to the call before it.
  [[nodiscard]] Attend::Problem attend_problem(
      const LayerBatch& batch, DType dtype,
      Attend::LogSums log_sums = Attend::LogSums::unused) const;

  void append(Context& context, const CacheAppend::Problem& problem, const LayerBatch& batch,
              const AppendRows& rows) const;
  void attend(Context& context, const Attend::Problem& problem, const LayerBatch& batch,
              const AttendRows& rows) const;

  /// Adds exactly this call of `attend`.
  void prepare_attend(Preparation& preparation, const Attend::Problem& problem) const;

  /// Both steps, between the exchanges with other ranks, which take `Scratch::split`. The batch is
  /// whole, and the rows are this rank's run of it.
  void mix(Context& context, const LayerBatch& batch, DType dtype, const AttentionRows& own) const;
  void prepare_mix(Preparation& preparation, const LayerBatch& batch, DType dtype) const;

  /// Does to keys, in place, what `append` does on their way to the cache.
  void prepare_keys(Context& context, const LayerBatch& batch, const Matrix& keys,
                    DType dtype) const;

 private:
  void set_rope(const Rope& rope, Device device);
  void set_norm(const QueryKeyNorm& norm, Device device);
  void set_score(const ScoreOptions& options, Device device);
  void set_bias(const ScoreOptions& options, Device device);
  /// For each head that the kernel sees, its number in the whole layer.
  [[nodiscard]] Indices head_numbers() const;

  AttentionSplit split_;
  Heads heads_;
  Mask mask_;
  std::optional<IdleHeads> idle_heads_;
  std::optional<float> clip_;
  Math math_;
  Rotation rotation_;
  std::optional<HeadNorm> norm_;
  Score score_;
  std::int64_t bias_reach_ = 0;

  // On the device; fp32, but for the axes.
  std::optional<Tensor> frequencies_;
  std::optional<Tensor> pair_axes_;
  NormTensors query_norm_;
  NormTensors key_norm_;
  std::optional<Tensor> bias_;
  std::optional<Tensor> sinks_;
};

}  // namespace narrowgauge
