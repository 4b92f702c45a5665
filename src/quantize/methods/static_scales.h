#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "narrowgauge/scheme.h"
#include "quantize/methods/input_statistics.h"

// Scales that are fixed by calibration, and cover all that it saw. A blank summary gives none.
namespace narrowgauge {

/// As `WeightTensors::input_scale` and `input_zero_point`.
struct InputScale {
  float scale = 1;
  std::int32_t zero_point = 0;
};

/// The outermost scale of these activations: for NVFP4, the one above its blocks. Throws if they
/// have only scales of groups, which cannot be fixed.
[[nodiscard]] std::optional<InputScale> static_input_scale(const ColumnSummary& inputs,
                                                           const Quantization& activations);

/// For a cache of e4m3 or int8 `codes`: one for each of `heads` equal runs of columns. Pass 1 for a
/// scale that all heads share.
[[nodiscard]] std::vector<float> static_cache_scales(const ColumnSummary& stored, DType codes,
                                                     std::int64_t heads);

}  // namespace narrowgauge
