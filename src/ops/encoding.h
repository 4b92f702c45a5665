#pragma once

#include <cstdint>
#include <optional>

#include "ops/prologue.h"

// The scales of ops/scaling.h that a whole row shares, for the back ends that run on the host.
namespace narrowgauge {

constexpr float kSmallestF16 = 0x1p-24F;
constexpr float kLargestF16 = 65504;

/// How the values that share a scale become codes.
struct Encoding {
  /// What is stored.
  float scale = 1;
  float multiplier = 1;
  float divisor = 1;
  std::optional<std::int32_t> zero = {};

  /// What is left is the cast.
  [[nodiscard]] float operator()(float value) const;
};

/// What a scale may need to know of its row.
struct RowRange {
  /// `a`. It counts only if `is_per_row(scaling)`.
  float largest = 0;
  /// These count only for a computed zero point, and if `largest` is finite.
  float least = 0;
  float greatest = 0;
};

[[nodiscard]] constexpr bool is_per_row(Scaling scaling) {
  return scaling == Scaling::computed || scaling == Scaling::bounded;
}

[[nodiscard]] float given_number(const Given& given, std::int64_t index = 0);

/// For `Scaling::divisor` and `Scaling::multiplier`.
[[nodiscard]] Encoding static_encoding(Scaling scaling, float given);

/// Of i8 or e4m3 codes for fp32 values, under an fp32 scale computed from their largest magnitude.
[[nodiscard]] Encoding computed_encoding(DType element, float largest);

[[nodiscard]] Encoding row_encoding(const Prologue::Problem& problem, const Given& given,
                                    const RowRange& row);

/// 1 if the quantization has none. The row's `largest` counts only for `Scaling::computed`.
[[nodiscard]] float outer_scale(const Quantization& quantization, Scaling scaling,
                                const Given& given, float largest = 0);

}  // namespace narrowgauge
