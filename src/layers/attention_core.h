#pragma once

#include <cstdint>
#include <optional>

#include "layers/dispatch.h"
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

  [[nodiscard]] const Heads& heads() const { return heads_; }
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

 private:
  void set_rope(const Rope& rope, Device device);
  void set_norm(const QueryKeyNorm& norm, Device device);
  void set_score(const ScoreOptions& options, Device device);
  void set_bias(const ScoreOptions& options, Device device);

  Heads heads_;
  Mask mask_;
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
