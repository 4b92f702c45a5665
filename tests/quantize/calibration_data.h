#pragma once

#include <cstdint>
#include <vector>

#include "narrowgauge/quantized_weight.h"
#include "quantize/methods/input_statistics.h"

// Inputs like a language model's, and what an error in a weight does to their outputs.
namespace narrowgauge::test {

/// fp32 `[rows, columns]`, correlated and with a few large channels. The seed picks the rows; all
/// seeds draw them from one distribution.
[[nodiscard]] Tensor correlated_inputs(std::int64_t rows, std::int64_t columns, std::uint64_t seed);

/// Of host inputs, which are added in uneven chunks.
[[nodiscard]] InputStatistics statistics_of(
    Context& context, const Tensor& inputs,
    InputStatistics::Detail detail = InputStatistics::Detail::hessian);

/// The mean of x xᵀ, in fp64.
using Doubles = std::vector<std::vector<double>>;
[[nodiscard]] Doubles hessian_of(const Tensor& inputs);

/// Σ (x (W - Q)ᵀ)², in fp64.
[[nodiscard]] double output_error(const Tensor& inputs, const Tensor& weight,
                                  const QuantizedWeight& quantized);

/// Σ (W - Q)², in fp64.
[[nodiscard]] double weight_error(const Tensor& weight, const QuantizedWeight& quantized);

/// Each preset that quantizes, and other forms of weight that no preset has.
[[nodiscard]] std::vector<Scheme> every_weight_format();

}  // namespace narrowgauge::test
