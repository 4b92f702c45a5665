#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "formats/weight_spec.h"
#include "ops/prologue.h"

namespace narrowgauge {

enum class Activation : std::uint8_t { identity, relu, silu, gelu, gelu_tanh };

/// What happens to the sums, in fp32 and in this order, before the one rounding to the output type:
/// scales, bias, activation or gating, residual.
struct Epilogue {
  Activation activation = Activation::identity;
  /// Output j is activation(channel 2j) * channel 2j + 1.
  bool gated = false;

  bool operator==(const Epilogue&) const = default;
};

/// The one matrix product: output = epilogue(prologue(rows of the input) x weightᵀ).
///
/// Sums are fp32, or int32 for integer activations. A weight with group scales, or of another float
/// type than the input, may be rounded once to the input's type.
struct Matmul {
  static constexpr std::string_view kName = "matmul";

  struct Problem {
    Rows rows;
    WeightSpec weight;
    /// A float type, or the scheme's activation element if the input arrives quantized.
    DType input = DType::f32;
    /// Whether `Matrix::is_aligned` holds for the input.
    bool input_aligned = true;
    std::optional<Norm> norm = {};
    Epilogue epilogue = {};
    /// A float type, also that of the residual.
    DType output = DType::f32;

    [[nodiscard]] bool quantizes() const { return weight.scheme.activations && is_float(input); }
    [[nodiscard]] bool has_prologue() const { return rows.gathered || norm || quantizes(); }

    /// The type in which activations enter the product.
    [[nodiscard]] DType operand() const {
      return weight.scheme.activations ? weight.scheme.activations->element : input;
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
    /// `[rows.count]`, if the input arrives quantized.
    const float* input_scales = nullptr;
    /// As packed by the back end's `WeightLayout`, aligned to 256 bytes.
    const std::byte* weight = nullptr;
    /// `[n]`, or null.
    const float* bias = nullptr;
    /// Shaped like the output, and may be the output itself; null data means none.
    Matrix residual = {};
    Matrix output;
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
};

}  // namespace narrowgauge
