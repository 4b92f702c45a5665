#pragma once

#include <cstdint>
#include <string_view>

#include "core/matrix.h"
#include "ops/scaling.h"

namespace narrowgauge {

/// A tensor seen as `[outer, axis, inner]` and quantized along the middle. Values and codes are
/// matrices of `outer` rows, in which (a, i) is element `a * inner + i`. With 4-bit codes `inner`
/// is 1 or even, and a last odd code clears the rest of its byte.
///
/// `quantization.block` says which values share a scale:
///   {1, b}, {1, kWhole}   b along the axis, the last block perhaps short, or all of it. The scales
///                         are `[outer, blocks(), inner]`; one-byte ones with an `inner` of 1 may
///                         be swizzled
///   {kWhole, 1}           those at one index of the axis: `[axis]`
///   {kWhole, kWhole}      all: `[1]`
struct BlockView {
  std::int64_t outer = 0;
  std::int64_t axis = 0;
  std::int64_t inner = 1;
  /// A float type.
  DType values = DType::f32;
  /// Elements are i8, i4, e4m3, e5m2 or e2m1, and scales f32, f16, bf16, e4m3 or e8m0.
  Quantization quantization;
  ScaleLayout scale_layout = ScaleLayout::row_major;

  /// Whether the scales are `[axis]` or `[1]`.
  [[nodiscard]] bool shares_scales() const { return quantization.block.rows == Block::kWhole; }

  [[nodiscard]] std::int64_t block_size() const {
    return quantization.block.columns == Block::kWhole ? axis : quantization.block.columns;
  }

  [[nodiscard]] std::int64_t blocks() const { return ceil_div(axis, block_size()); }
  [[nodiscard]] bool empty() const { return outer == 0 || axis == 0 || inner == 0; }
  bool operator==(const BlockView&) const = default;
};

/// Values to codes, without zero points, by the arithmetic of ops/scaling.h.
///  - Shared scales are f32, have no outer scale, and follow the `divisor` or `multiplier` form of
///    ROWS, for any element. `given.pointer` has one number for each scale.
///  - Others follow BLOCKS. An outer scale is one for the tensor: `measured`, `divisor` or
///    `multiplier`. Swizzled scales get all their padding written, as zeros.
struct BlockQuantize {
  static constexpr std::string_view kName = "quantize";

  struct Problem {
    BlockView view;
    Scaling scaling = Scaling::computed;
    /// For f32 scales of blocks.
    bool power_of_two_scales = false;

    [[nodiscard]] bool empty() const { return view.empty(); }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    Matrix values;
    Given given = {};
    Matrix codes;
    /// Always written. Shared ones may be `given.pointer` itself in the `divisor` form.
    void* scales = nullptr;
    /// One number, written if the quantization has an outer block.
    float* outer_scale = nullptr;
  };
};

/// value = (code - zero) * (scale * outer scale), in fp32, then rounded to the values' type.
struct BlockDequantize {
  static constexpr std::string_view kName = "dequantize";

  using Problem = BlockView;

  struct Operands {
    Matrix codes;
    /// Null means that all are 1.
    const void* scales = nullptr;
    /// Laid out like the scales, if the quantization has zero points, which are integers.
    const std::int32_t* zeros = nullptr;
    /// If the quantization has an outer block: `[1]`, or `[outer]` if that block has one row.
    const float* outer_scales = nullptr;
    Matrix values;
  };
};

}  // namespace narrowgauge
