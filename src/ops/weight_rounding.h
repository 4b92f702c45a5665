#pragma once

#include <cstdint>
#include <numeric>
#include <string_view>

#include "core/matrix.h"

// Rounding a weight under given scales. It is transposed, `[inputs, channels]`, so that channels
// lie side by side. Matrices are fp32, and need only be aligned to their elements.
namespace narrowgauge {

/// The values that the weights of each group and channel can take: code x step + offset. A
/// weight's code is the nearest to (weight - offset) / step.
struct WeightGrid {
  /// Both `[groups, channels]`.
  Matrix steps;
  Matrix offsets;
};

/// The codes of i4, i8, e2m1 or e4m3, in a form that lets one formula round to any of them: hold x
/// to the range, then add and subtract `carrier` x the power of two at or below max(|x|, `flat`).
struct CodeSet {
  float lowest = 0;
  float highest = 0;
  /// Below twice this magnitude, codes are evenly spaced.
  float flat = 0;
  /// Its last place is the spacing of the codes from 1 to 2, were `flat` no more than 1.
  float carrier = 0;
};

[[nodiscard]] constexpr CodeSet code_set_of(DType element) {
  switch (element) {
    case DType::i4:
      return {.lowest = -8, .highest = 7, .flat = 8, .carrier = 0x1.8p20F};
    case DType::i8:
      return {.lowest = -128, .highest = 127, .flat = 128, .carrier = 0x1.8p16F};
    case DType::e2m1:
      return {.lowest = -6, .highest = 6, .flat = 1, .carrier = 0x1.8p22F};
    default:
      return {.lowest = -448, .highest = 448, .flat = 0x1p-6F, .carrier = 0x1.8p20F};
  }
}

/// What rounding to nearest would cost: eᵀ M e, where e is the errors of one channel in one run of
/// `span()` inputs, and M is that run's part of a metric.
struct ScoreRounding {
  static constexpr std::string_view kName = "score_rounding";
  /// The size of a correlated metric's diagonal blocks.
  static constexpr std::int64_t kMetricWidth = 128;

  struct Problem {
    std::int64_t inputs = 0;
    std::int64_t channels = 0;
    std::int64_t group_size = 1;
    DType element = DType::i4;
    /// Otherwise the metric is diagonal.
    bool correlated = false;

    /// A run lies within one group and one block of the metric. The last may be short.
    [[nodiscard]] std::int64_t span() const {
      return group_size >= inputs ? kMetricWidth : std::gcd(group_size, kMetricWidth);
    }
    [[nodiscard]] std::int64_t runs() const { return ceil_div(inputs, span()); }
    [[nodiscard]] std::int64_t metric_width() const { return correlated ? kMetricWidth : 1; }

    [[nodiscard]] bool empty() const { return inputs == 0 || channels == 0; }
  };

  struct Operands {
    Matrix weights;
    WeightGrid grid;
    /// Dense `[inputs, metric_width()]`: its symmetric diagonal blocks, one below the other.
    const float* metric = nullptr;
    /// `[runs(), channels]`.
    Matrix scores;
  };
};

/// Rounds a few inputs, from the last to the first. What is rounded for input j is its weight, plus
/// what it carries in, plus feedback[i, j] x the error of each later input i.
struct RoundInputs {
  static constexpr std::string_view kName = "round_inputs";
  static constexpr std::int64_t kMaxCount = 32;

  struct Problem {
    std::int64_t count = 0;
    std::int64_t channels = 0;
    std::int64_t group_size = 1;
    DType element = DType::i4;

    [[nodiscard]] bool empty() const { return count == 0 || channels == 0; }
  };

  struct Operands {
    /// `[count]`: distinct rows of `weights`.
    const std::int32_t* inputs = nullptr;
    /// Those rows are replaced by their codes.
    Matrix weights;
    WeightGrid grid;
    /// `[count, count]`, read only below the diagonal.
    Matrix feedback;
    /// `[count, channels]`: what is carried in, replaced by each weight less its code's value.
    Matrix errors;
  };
};

}  // namespace narrowgauge
