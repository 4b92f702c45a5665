#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "quantize/methods/input_statistics.h"
#include "quantize/methods/weight_job.h"

// Scales s that move magnitude from an input into the weights that read it: (x / s) (W s)ᵀ = x Wᵀ.
// The caller folds 1 / s into whatever produces x, and tells the statistics by `divide_columns`.
// Scales are finite and positive, and all 1 if the statistics are blank.
namespace narrowgauge {

/// For each column, the channel of the producer that it comes from. Columns of one source get one
/// scale, as the heads that share their values must. Empty if each has its own.
using ColumnSources = std::vector<std::int64_t>;

/// AWQ (Lin et al., 2023): the power of the columns' magnitudes under which rounding changes the
/// outputs least. All 1 if none helps. A Hessian sharpens the measure, but is not needed.
[[nodiscard]] std::vector<float> awq_scales(const InputStatistics& inputs,
                                            std::span<const WeightJob> jobs,
                                            const ColumnSources& sources = {});

struct SmoothingOptions {
  /// 0 to 1: how much of the inputs' unevenness the weights take over.
  float strength = 0.5F;
  ColumnSources sources = {};
};

/// SmoothQuant (Xiao et al., 2022): max|x|^strength / max|W|^(1 - strength), for each column.
[[nodiscard]] std::vector<float> smoothing_scales(const InputStatistics& inputs,
                                                  std::span<const WeightJob> jobs,
                                                  const SmoothingOptions& options = {});

/// W s, in fp32.
[[nodiscard]] Tensor multiply_columns(const Tensor& weight, std::span<const float> scales);

}  // namespace narrowgauge
