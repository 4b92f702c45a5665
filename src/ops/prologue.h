#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.h"
#include "narrowgauge/moe_options.h"
#include "narrowgauge/operations.h"
#include "ops/scaling.h"

namespace narrowgauge {

/// Which rows of its input an operation works on.
struct Rows {
  std::int64_t count = 0;
  /// Row i is input row `gather[i]`, rather than input row i.
  bool gathered = false;
  /// If not 0, the rows are sorted among so many experts, as ops/routing.h describes.
  std::int64_t experts = 0;
  /// The number of input rows, if experts' rows are gathered from them.
  std::int64_t sources = 0;
  /// Further experts, such as other ranks', to which rows fall too. Only speed depends on it.
  std::int64_t other_experts = 0;

  [[nodiscard]] std::int64_t all_experts() const { return experts + other_experts; }

  /// As they lie once they have been gathered.
  [[nodiscard]] Rows in_place() const {
    return {.count = count, .experts = experts, .other_experts = other_experts};
  }

  bool operator==(const Rows&) const = default;
};

/// How the columns of an input become those of a weight.
struct ColumnMap {
  /// Whether the input's columns are `Input::column_bytes` apart, as in a transposed matrix.
  bool strided = false;
  /// The input's number of columns, if `Input::order` picks from them.
  std::optional<std::int64_t> reordered_from = {};
  /// Whether there are `Input::multipliers`.
  bool multiplied = false;

  bool operator==(const ColumnMap&) const = default;
};

/// Statistics are fp32, over a row, summed in any order.
struct Norm {
  using Kind = NormKind;

  Kind kind = Kind::rms;
  float epsilon = 1e-5F;
  /// Whether a layer norm's variance is max(mean(x²) - mean(x)², 0), not mean((x - mean(x))²).
  bool one_pass = false;
  /// Of the weight and the bias: f32, or the input's type.
  DType parameters = DType::f32;

  bool operator==(const Norm&) const = default;
};

/// All that a prologue reads. Matrices need only be aligned to their elements.
struct Input {
  Matrix values;
  /// `[rows.count]`, if the rows are gathered.
  const std::int32_t* gather = nullptr;
  /// `[input_columns()]`, aligned to 16 bytes. A null weight is one, and a null bias zero.
  const void* norm_weight = nullptr;
  const void* norm_bias = nullptr;
  std::int64_t column_bytes = 0;
  /// `[rows.count, input_columns()]`, of the input's type; never gathered or strided.
  Matrix residual = {};
  /// Both `[columns]`, aligned to 16 bytes.
  const std::int32_t* order = nullptr;
  const float* multipliers = nullptr;
  Given given = {};
  /// `[rows.count]`, if each expert has a prologue of its own. `order` and `multipliers` then have
  /// a row for each expert, `stacked_columns` apart, and `given.pointer` has a number for each.
  const std::int32_t* row_experts = nullptr;
};

/// From one expert's column order or multipliers to the next's, so that all are aligned.
[[nodiscard]] constexpr std::int64_t stacked_columns(std::int64_t columns) {
  return round_up(columns, 4);
}

/// What happens to rows of activations, in one pass. Each step is optional; with none, it is a
/// copy. Each works in fp32 and rounds its result to the input's type, T:
///   1. gather rows
///   2. gate:      v[k] = activation(x[k]) * x[input_columns() + k]
///   3. residual:  v[k] += residual[k], which is also written out
///   4. norm, and then perhaps v[k] += residual[k] in place of step 3
///   5. columns:   v[j] = v[order[j]] * multipliers[j], and 0 where order[j] is -1
///   6. clamp, to bounds that are values of T; NaN stays
///   7. quantize, as ops/scaling.h defines, or measure
///
/// Its quantizations are these; `BlockQuantize` has all others.
///   ROWS     i8 (perhaps with an integer zero point) or e4m3. `block.rows` is `kWhole` exactly if
///            the scaling is one for the tensor.
///   BLOCKS   1x128  e4m3, f32 scales
///            1x32   e4m3, e5m2 or e2m1, e8m0 scales
///            1x16   e2m1, e4m3 scales, and an outer scale. `outer_block->rows` is `kWhole` exactly
///                   if the scaling is one for the tensor.
/// A last block may be short. A last odd e2m1 code clears the rest of its byte.
///
/// With `rows.experts`, each expert has a prologue of its own: see `Input::row_experts`. Scales
/// that would be one for the tensor are then written for every row. The scaling is `computed`, or a
/// `divisor` without zero points.
struct Prologue {
  static constexpr std::string_view kName = "prologue";

  struct Problem {
    Rows rows;
    /// Of the output.
    std::int64_t columns = 0;
    /// A float type.
    DType input = DType::f32;
    std::optional<Norm> norm = {};
    std::optional<Quantization> quantization = {};
    /// Anything but the default comes without a gate or a residual.
    ColumnMap column_map = {};
    std::optional<Activation> gate = {};
    /// The form of a `silu` gate, if it is not the plain one.
    std::optional<ClampedGate> clamped_gate = {};
    bool residual = false;
    std::optional<Clamp> clamp = {};
    Scaling scaling = Scaling::computed;
    /// For 1x128 blocks.
    bool power_of_two_scales = false;
    /// For one-byte scales. All padding is written, as zeros.
    ScaleLayout scale_layout = ScaleLayout::row_major;
    /// For ROWS: f32 or f16, of each row's fp32 sum of what enters step 7, in any fixed order.
    std::optional<DType> sums = {};
    /// The output is bf16, exactly, and `outer_scales` gets the rest of the scale for every row. No
    /// `scales` are written. Under one-byte scales that is code * s, and G or 1. For ROWS, without
    /// a zero point and with an f32 scale, it is the code, and s.
    bool expands = false;
    /// Without a quantization: writes nothing but `*largest`, not even the residual sum.
    bool measures = false;
    /// With a norm and no other step. The output may then be the residual.
    bool adds_after_norm = false;

    /// The width of steps 2 to 4. A gated row is twice as wide in memory.
    [[nodiscard]] std::int64_t input_columns() const {
      return column_map.reordered_from.value_or(columns);
    }

    [[nodiscard]] DType output() const {
      if (expands) {
        return DType::bf16;
      }
      return quantization ? quantization->element : input;
    }

    /// The columns of a block; 0 for ROWS, or without a quantization.
    [[nodiscard]] std::int64_t block_columns() const {
      return quantization ? quantization->block.columns : 0;
    }

    [[nodiscard]] std::int64_t scales_per_row() const {
      return block_columns() == 0 ? 1 : ceil_div(columns, block_columns());
    }

    /// The pass that has to come before one whose scaling is `measured`.
    [[nodiscard]] Problem measurement() const {
      return {.rows = rows,
              .columns = columns,
              .input = input,
              .norm = norm,
              .column_map = column_map,
              .gate = gate,
              .clamped_gate = clamped_gate,
              .residual = residual,
              .clamp = clamp,
              .measures = true};
    }

    [[nodiscard]] bool empty() const { return rows.count == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    Input input;
    /// `[rows.count, columns]`, apart from the input.
    Matrix output;
    /// `[rows.count, scales_per_row()]` of the scale type, or just one if it is for the tensor.
    void* scales = nullptr;
    /// Like the scales, if the quantization has zero points.
    std::int32_t* zeros = nullptr;
    /// `[rows.count]`, or just one if it is for the tensor and the problem does not expand.
    float* outer_scales = nullptr;
    /// `[rows.count]`.
    void* sums = nullptr;
    /// Null data means not wanted. It may be the residual, or the input if that is not gathered.
    Matrix residual_sum = {};
    /// One number, holding anything before: `a` of all rows together, without a floor.
    float* largest = nullptr;
  };
};

}  // namespace narrowgauge
