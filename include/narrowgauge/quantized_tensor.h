#pragma once

#include <cstdint>
#include <optional>

#include "narrowgauge/context.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge {

/// How a tensor of any rank is quantized. A block's `columns` run along `axis`; its `rows` stand
/// for all other axes together, and are 1 or `Block::kWhole`:
///
///   block             one scale for each          shape of the scales
///   {1, kWhole}       token                       the codes', with 1 along the axis
///   {1, b}            b elements                  the codes', with ceil(extent / b) along the axis
///   {kWhole, kWhole}  tensor                      [1]
///   {kWhole, 1}       index of the axis (static)  [extent]
struct QuantizedFormat {
  Quantization quantization;
  /// Negative values count from the end.
  int axis = -1;
  /// Swizzled scales are a flat array, and need blocks along the last axis. All the other axes
  /// count as the rows of one matrix.
  ScaleLayout scale_layout = ScaleLayout::row_major;

  bool operator==(const QuantizedFormat&) const = default;
};

/// Quantized activations on one device: value = (code - zero) x scale x outer scale. Whatever takes
/// one checks its types and shapes, and on the host that its scales are finite. All tensors but the
/// codes are dense.
struct QuantizedTensor {
  QuantizedFormat format;
  /// In the shape of the values.
  Tensor codes;
  Tensor scales;
  /// `i32`, shaped like the scales, if the format has zero points.
  std::optional<Tensor> zeros = {};
  /// fp32 `[..., 1]` or `[1]`, if the format has an outer block.
  std::optional<Tensor> outer_scales = {};
  /// fp32 or fp16 `[..., 1]`. If present, quantizers write each row's sum of unquantized values.
  std::optional<Tensor> sums = {};

  /// Uninitialised, on the context's device, without sums.
  [[nodiscard]] static QuantizedTensor allocate(Context& context, const QuantizedFormat& format,
                                                const Shape& shape);
};

}  // namespace narrowgauge
