#pragma once

#include <cstdint>
#include <optional>

#include "layers/layer_batch.h"
#include "layers/row_norm.h"
#include "narrowgauge/joint_attention.h"

namespace narrowgauge {

/// An `InputNorm`, checked and on a device.
class StreamNorm {
 public:
  StreamNorm(const InputNorm& norm, std::int64_t columns, Device device);

  /// Throws unless it can take a batch of this shape.
  void check(const BatchShape& shape) const;

  /// The output is apart from the input.
  void forward(Context& context, const LayerBatch& batch, const Activations& input,
               const Matrix& output) const;

  void prepare(Preparation& preparation, const AttentionLimits& limits) const;

 private:
  [[nodiscard]] GroupNorm::Problem group_problem(const BatchShape& shape, DType dtype) const;

  /// If there are no groups.
  std::optional<RowNorm> of_rows_;
  GroupNorm::Problem of_groups_;
  NormTensors group_tensors_;
};

}  // namespace narrowgauge
