#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ops/prologue.h"

// ops/scaling.h, as code. Only host memory is read.
namespace narrowgauge::reference {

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

/// NaN if any value is.
[[nodiscard]] float largest_magnitude(std::span<const float> values);

[[nodiscard]] float given_number(const Given& given, std::int64_t index = 0);

/// For `Scaling::divisor` and `Scaling::multiplier`.
[[nodiscard]] Encoding static_encoding(Scaling scaling, float given);

[[nodiscard]] Encoding row_encoding(const Prologue::Problem& problem, const Given& given,
                                    std::span<const float> row);

/// The blocks under one outer scale.
struct BlockScaling {
  Quantization quantization;
  bool power_of_two = false;
  float outer = 1;

  [[nodiscard]] Encoding encoding(std::span<const float> block) const;
};

/// 1 if the quantization has none. `row` counts only for `Scaling::computed`.
[[nodiscard]] float outer_scale(const Quantization& quantization, Scaling scaling,
                                const Given& given, std::span<const float> row = {});

}  // namespace narrowgauge::reference
