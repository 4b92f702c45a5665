#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "formats/scale_limits.h"
#include "formats/weight_spec.h"
#include "ops/prologue.h"
#include "ops/routing.h"

namespace narrowgauge {

/// What happens to the sums, in fp32 and in this order, before the one rounding to the output type:
/// scales, channel offset x token sum, bias, activation or gating, softcap, residual.
struct Epilogue {
  Activation activation = Activation::identity;
  /// Output j is activation(channel 2j) * channel 2j + 1.
  bool gated = false;
  /// The form of a gated `silu`, if it is not the plain one.
  std::optional<ClampedGate> clamped_gate = {};
  /// x becomes softcap x tanh(x / softcap).
  std::optional<float> softcap = {};

  bool operator==(const Epilogue&) const = default;
};

/// The scale of a token and a group of columns is at `token * token_stride + group`.
struct TokenScales {
  const float* scales = nullptr;
  /// Laid out like the scales, if the scheme has them.
  const std::int32_t* zeros = nullptr;
  std::int64_t token_stride = 1;
  /// `[rows.count]`, if the weight has channel offsets: each token's sum before it was quantized.
  const float* sums = nullptr;
};

/// The one matrix product: output = epilogue(prologue(rows of the input) x weightᵀ).
///
/// Back ends see only canonical weights, which `Projection` makes of all others:
///  - Every channel has scales of its own. Without groups that is one fp32 scale and no outer one.
///    With groups, outer scales, if any, are `[n, 1]`.
///  - Offset zero points come only with groups.
///  - Columns are in group order, and nothing about the input is left in the weight's tensors.
///
/// Activations enter in one of these forms:
///  - floats, against floats or against i4, i8, e4m3 or e2m1 with any scales and zero points;
///  - bf16 with a scale per token, against the same. The prologue expands to this, exactly, all
///    quantized activations that the next two forms leave out;
///  - i8 with a scale and perhaps a zero point per token, against i8 per channel, against i4 per
///    channel, perhaps with integer zero points and channel offsets, or against i4 with u8 group
///    scales, for which (code - zero) x scale fits i8;
///  - e4m3 with a scale per token or per 128 columns, against e4m3, e2m1, or i4 with or without
///    integer zero points, with a scale per channel or per group of a multiple of 32.
///
/// Sums are fp32, or int32 for integer activations. A weight with group scales, or of another float
/// type than the input, may be rounded once to the input's type.
///
/// With `rows.experts`, each expert's range of rows meets a weight of its own, all of one spec.
/// Output rows outside the ranges are left alone, and what their input rows hold has no effect.
/// Such a product gathers rows itself, so that a token passes the prologue once: `input_scales`
/// are indexed like the input's rows. Its output is a float type, and its activations have no
/// computed scale for the whole tensor, which would let one token change the others.
struct Matmul {
  static constexpr std::string_view kName = "matmul";

  struct Problem {
    Rows rows;
    WeightSpec weight;
    /// A float type, or `operand()` if the input arrives quantized.
    DType input = DType::f32;
    /// Whether a bf16 input is quantized activations that have been expanded.
    bool input_expanded = false;
    /// Whether `Matrix::is_aligned` holds for the input.
    bool input_aligned = true;
    std::optional<Norm> norm = {};
    Epilogue epilogue = {};
    /// A float type, also that of the residual. Or, for i8 activations and no epilogue, i32: the
    /// sums themselves, corrected for the tokens' zero points, without scales or channel offsets.
    DType output = DType::f32;
    Math math = Math::exact;
    ColumnMap column_map = {};
    /// Whether `Input::given` holds the activations' outermost scale, in the divisor form.
    bool static_scale = false;
    ScaleLimits limits = {};
    /// Whether the column map and the static scale differ among experts: see `Input::row_experts`.
    /// The prologue then does the gathering.
    bool prologue_by_expert = false;
    /// Whether the prologue does the gathering although the experts share it.
    bool gathers_first = false;

    [[nodiscard]] bool input_quantized() const { return !is_float(input) || input_expanded; }
    [[nodiscard]] bool quantizes() const { return weight.scheme.activations && !input_quantized(); }
    [[nodiscard]] bool has_prologue() const {
      return prologue_gathers() || norm || column_map != ColumnMap{} || quantizes();
    }

    [[nodiscard]] bool product_gathers() const {
      return rows.gathered && rows.experts != 0 && !prologue_by_expert && !gathers_first;
    }
    [[nodiscard]] bool prologue_gathers() const { return rows.gathered && !product_gathers(); }

    /// The type in which activations enter the product.
    [[nodiscard]] DType operand() const {
      return weight.code_operand().value_or(has_token_scales() ? DType::bf16 : input);
    }

    [[nodiscard]] bool has_token_scales() const { return weight.scheme.activations.has_value(); }

    [[nodiscard]] std::int64_t token_group_columns() const { return weight.token_group_columns(); }

    [[nodiscard]] bool has_token_zeros() const {
      return has_token_scales() && weight.scheme.activations->zero_points != ZeroPoints::none;
    }

    [[nodiscard]] std::int64_t output_columns() const {
      return epilogue.gated ? weight.n / 2 : weight.n;
    }

    /// The prologue as an operation of its own.
    [[nodiscard]] Prologue::Problem prologue() const;

    /// What is left once `prologue()` has been run into aligned scratch.
    [[nodiscard]] Problem after_prologue() const;

    [[nodiscard]] bool empty() const { return rows.count == 0 || weight.n == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    Input input;
    /// If the input arrives quantized.
    TokenScales input_scales = {};
    /// `[n]`, if the tokens have zero points: the sum over K of each channel's integer weights.
    const std::int32_t* weight_sums = nullptr;
    /// `[n]`, if the weight has them.
    const float* channel_offsets = nullptr;
    /// As packed by the back end's `WeightLayout`, aligned to 256 bytes.
    const std::byte* weight = nullptr;
    /// `[n]`, or null.
    const float* bias = nullptr;
    /// Shaped like the output, and may be the output itself; null data means none.
    Matrix residual = {};
    Matrix output;
    /// With experts. Their weights are `expert_bytes` apart, a multiple of 256, and what is `[n]`
    /// above is `[experts, n]`.
    ExpertRanges ranges = {};
    std::int64_t expert_bytes = 0;
  };
};

/// How a back end stores weights. All its kernels read the one layout, because the number of rows
/// picks the kernel anew on each call. A packed weight is one pointer-free buffer, built on the
/// host.
class WeightLayout {
 public:
  virtual ~WeightLayout() = default;

  [[nodiscard]] virtual std::int64_t packed_bytes(const WeightSpec& spec) const = 0;

  /// Writes every byte of `packed`.
  virtual void pack(const QuantizedWeight& weight, std::span<std::byte> packed) const = 0;

  /// The exact inverse of `pack`.
  [[nodiscard]] virtual QuantizedWeight unpack(const WeightSpec& spec,
                                               std::span<const std::byte> packed) const = 0;

  /// If not 0, each run of so many rows is packed on its own, one after another.
  [[nodiscard]] virtual std::int64_t panel_rows() const { return 0; }

  /// One row of what `unpack` gives. Without panels, it costs as much as all of them.
  [[nodiscard]] virtual QuantizedWeight unpack_row(const WeightSpec& spec,
                                                   std::span<const std::byte> packed,
                                                   std::int64_t row) const;
};

}  // namespace narrowgauge
