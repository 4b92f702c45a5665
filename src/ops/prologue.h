#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/matrix.h"
#include "narrowgauge/scheme.h"

namespace narrowgauge {

/// Which rows of its input an operation works on.
struct Rows {
  std::int64_t count = 0;
  /// Row i is input row `gather[i]`, rather than input row i.
  bool gathered = false;

  bool operator==(const Rows&) const = default;
};

/// Statistics are fp32, over a row. The result is rounded to the input's type.
struct Norm {
  enum class Kind : std::uint8_t {
    rms,    ///< x / sqrt(mean(x²) + epsilon) * weight + bias
    layer,  ///< the same, of x - mean(x)
  };

  Kind kind = Kind::rms;
  float epsilon = 1e-5F;

  bool operator==(const Norm&) const = default;
};

/// The rows that a prologue reads, and the parameters of its norm.
struct Input {
  Matrix values;
  /// `[rows.count]`, if the rows are gathered.
  const std::int32_t* gather = nullptr;
  /// `[columns]`, aligned to 16 bytes. A norm needs the weight; a null bias is zero.
  const float* norm_weight = nullptr;
  const float* norm_bias = nullptr;
};

/// What happens to activations on their way into a product, in one pass: gather, normalise,
/// quantize. Each step is optional; with none, it is a copy.
///
/// Quantization is per row. With `a` the row's largest magnitude, at least 1e-6 as rounded to the
/// input's type, and NaN if any value is:
///   i8:    scale = a / 127,                   code = cast(x * (127 / a))
///   e4m3:  scale = max(a / 448, 1 / 229376),  code = cast(x * min(448 / a, 229376))
struct Prologue {
  static constexpr std::string_view kName = "prologue";

  struct Problem {
    Rows rows;
    std::int64_t columns = 0;
    /// A float type.
    DType input = DType::f32;
    std::optional<Norm> norm = {};
    std::optional<Quantization> quantization = {};

    [[nodiscard]] DType output() const { return quantization ? quantization->element : input; }
    [[nodiscard]] bool empty() const { return rows.count == 0; }
    bool operator==(const Problem&) const = default;
  };

  struct Operands {
    Input input;
    /// `[rows.count, columns]`, apart from the input.
    Matrix output;
    /// `[rows.count]`, written if the problem quantizes.
    float* scales = nullptr;
  };
};

}  // namespace narrowgauge
