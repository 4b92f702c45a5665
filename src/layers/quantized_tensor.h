#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "narrowgauge/quantized_tensor.h"

namespace narrowgauge {

/// "float4_e2m1fn with float8_e4m3fn scales per 1x16 and an outer scale per token"
[[nodiscard]] std::string describe_activations(const Quantization& quantization);

/// The format's axis, counted from the front. Scales for the whole tensor have no axis of their
/// own, and get the last.
[[nodiscard]] std::int64_t axis_of(const QuantizedFormat& format, const Shape& shape);

/// The block of the scale that is computed last, or calibrated.
[[nodiscard]] inline const Block& outermost_block(const Quantization& quantization) {
  return quantization.outer_block ? *quantization.outer_block : quantization.block;
}

/// The shapes of the tensors beside codes of some shape.
struct SideShapes {
  /// Checks the format.
  SideShapes(const QuantizedFormat& format, const Shape& shape, std::string_view operation);

  Shape scales;
  Shape outer_scales;
  Shape sums;
};

/// Checks the format, and the types, shapes and devices of all the tensors.
void validate(const QuantizedTensor& tensor, std::string_view operation, Device device);

/// For dense scales. Those on a GPU are let through, since reading them would stall the stream.
void check_finite(const Tensor& scales, std::string_view what);

/// `validate`, and `check_finite` of both levels of scales.
void validate_input(const QuantizedTensor& tensor, std::string_view operation, Device device);

}  // namespace narrowgauge
