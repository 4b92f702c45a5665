#pragma once

#include <cstdint>
#include <optional>

#include "narrowgauge/scheme.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge {

/// The host tensors of a weight `[N, K]`.
struct WeightTensors {
  /// `[N, K]`, of the scheme's element type; plain floats if it leaves weights unquantized.
  Tensor codes;
  /// `[blocks along N, blocks along K]`, of the scheme's scale type. Here and below, one value may
  /// come as `[]` or `[1]`, and one for each row as `[N]`.
  std::optional<Tensor> scales = {};
  /// Shaped like the scales: `i8` in the codes' own signed range, or offsets of the scale type.
  std::optional<Tensor> zeros = {};
  /// fp32 `[N, 1]` or `[1, 1]`, if the scheme has an outer block.
  std::optional<Tensor> outer_scales = {};
  /// `i32 [K]`: the group of each input, where that is not k / group size (GPTQ's act-order).
  /// The scales may then have any number of columns.
  std::optional<Tensor> groups = {};
  /// `[K]`, of a float type: multiplies the input before it is quantized (AWQ's pre-quant scale).
  std::optional<Tensor> input_multipliers = {};
  /// A calibrated scale for all activations, in place of their outermost computed one. It is the
  /// scale that dequantizes, not its reciprocal.
  std::optional<float> input_scale = {};
  /// Goes with `input_scale`, if the activations have zero points.
  std::int32_t input_zero_point = 0;
};

/// A weight in the one form that every checkpoint is read into and every back end packs from.
class QuantizedWeight {
 public:
  /// Checks types, shapes, ranges and that all is finite. Shares the tensors' memory, except that
  /// tensors whose rows are not contiguous are copied.
  QuantizedWeight(const Scheme& scheme, WeightTensors tensors);

  [[nodiscard]] const Scheme& scheme() const { return scheme_; }
  [[nodiscard]] const WeightTensors& tensors() const { return tensors_; }
  [[nodiscard]] const Tensor& codes() const { return tensors_.codes; }
  [[nodiscard]] const std::optional<Tensor>& scales() const { return tensors_.scales; }
  [[nodiscard]] std::int64_t out_features() const { return codes().shape()[0]; }
  [[nodiscard]] std::int64_t in_features() const { return codes().shape()[1]; }

 private:
  Scheme scheme_;
  WeightTensors tensors_;
};

/// Rounds a finite fp32, fp16 or bf16 host matrix `[N, K]` to the nearest codes.
[[nodiscard]] QuantizedWeight quantize(const Tensor& weight, const Scheme& scheme);

/// The values that a weight stands for, as fp32 `[N, K]`, without its input multipliers.
[[nodiscard]] Tensor dequantize(const QuantizedWeight& weight);

}  // namespace narrowgauge
