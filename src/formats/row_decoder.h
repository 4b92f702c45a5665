#pragma once

#include <cstdint>
#include <vector>

#include "formats/selection.h"
#include "narrowgauge/quantized_weight.h"

namespace narrowgauge {

/// Decodes a weight one row at a time. The tensors must outlive it.
class RowDecoder {
 public:
  RowDecoder(const Quantization& format, const WeightTensors& tensors);

  [[nodiscard]] std::vector<float> values(std::int64_t row) const;

  /// What meets int8 activations: code - zero, times the scale if that is an integer.
  [[nodiscard]] std::vector<float> integers(std::int64_t row) const;

 private:
  /// The entries of `scales` or `zeros` that a row has.
  [[nodiscard]] std::vector<float> block_row(const Tensor& blocks, std::int64_t row) const;

  /// `values[k] = combine(values[k], entries[group of k])`.
  template <class Combine>
  void apply(std::vector<float>& values, const std::vector<float>& entries, Combine combine) const;

  Quantization format_;
  const WeightTensors* tensors_;
  /// Empty unless the weight has act-order.
  Indices groups_;
};

}  // namespace narrowgauge
