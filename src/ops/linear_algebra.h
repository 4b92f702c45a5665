#pragma once

#include <cstdint>
#include <string_view>

#include "core/matrix.h"

// The steps from which calibration builds its statistics and factorisations. Matrices are fp32
// unless a type is given, and need only be aligned to their elements.
namespace narrowgauge {

/// Takes the rows of a matrix into running measures of each column.
struct MeasureColumns {
  static constexpr std::string_view kName = "measure_columns";

  /// The rows of `Operands::measures`. Only the sums are sure to show a NaN.
  enum Measure : std::uint8_t { kSumOfMagnitudes, kSumOfSquares, kLeast, kGreatest, kMeasures };

  struct Problem {
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    DType dtype = DType::f32;

    [[nodiscard]] bool empty() const { return rows == 0 || columns == 0; }
  };

  struct Operands {
    Matrix input;
    /// `[kMeasures, columns]`, updated.
    Matrix measures;
  };
};

/// sums += leftᵀ right, summed in fp32.
struct AddProducts {
  static constexpr std::string_view kName = "add_products";

  struct Problem {
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    std::int64_t depth = 0;
    /// Of both factors.
    DType dtype = DType::f32;
    bool subtract = false;
    /// Leaves the sums below the diagonal as they are.
    bool upper = false;

    [[nodiscard]] bool empty() const { return rows == 0 || columns == 0 || depth == 0; }
  };

  struct Operands {
    /// `[depth, rows]` and `[depth, columns]`.
    Matrix left;
    Matrix right;
    /// `[rows, columns]`.
    Matrix sums;
  };
};

/// Reorders and scales a symmetric matrix: with a = order[i] and b = order[j], element [i, j] is
/// upper[min(a, b), max(a, b)] x (factors[a] x factors[b]), plus `damping` if i is j.
struct GatherSymmetric {
  static constexpr std::string_view kName = "gather_symmetric";

  struct Problem {
    std::int64_t size = 0;
    /// Only the diagonal blocks of this size are kept. A short last one is padded with zeros.
    std::int64_t width = 1;
    float damping = 0;

    [[nodiscard]] bool empty() const { return size == 0; }
  };

  struct Operands {
    Matrix upper;
    const std::int32_t* order = nullptr;
    const float* factors = nullptr;
    /// `[size, width]`.
    Matrix output;
  };
};

/// The first few steps of H = L D Lᵀ, where L has a unit diagonal. They read the first `rows` rows
/// of H's upper triangle, and write as many columns of L below the diagonal. Right of their
/// diagonal block those rows become R = √D Lᵀ, and what is left to factorise is H - RᵀR.
struct FactorRows {
  static constexpr std::string_view kName = "factor_rows";
  static constexpr std::int64_t kMaxRows = 32;

  struct Problem {
    std::int64_t rows = 0;
    std::int64_t size = 0;

    [[nodiscard]] bool empty() const { return rows == 0; }
  };

  struct Operands {
    /// `[size, size]`.
    Matrix matrix;
    /// `[rows]`: D. Unless all are positive, H was not positive definite and the rest is void.
    float* pivots = nullptr;
  };
};

}  // namespace narrowgauge
