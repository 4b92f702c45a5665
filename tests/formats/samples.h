#pragma once

#include <string>
#include <vector>

#include "narrowgauge/quantized_weight.h"
#include "support/data.h"

// Weights of every kind, for the property tests.
namespace narrowgauge::test {

/// The presets that quantize, and the variants of them that take other paths.
[[nodiscard]] std::vector<Scheme> quantized_schemes();

/// Rows of unlike magnitude and off centre, quantized.
[[nodiscard]] QuantizedWeight sample_weight(Random& random, const Scheme& scheme,
                                            const Shape& shape);

/// The same codes and scales, with inputs dealt to the groups at random: evenly, as GPTQ does, or
/// not. Empty if the scheme has no act-order.
[[nodiscard]] std::optional<QuantizedWeight> with_act_order(Random& random,
                                                            const QuantizedWeight& weight,
                                                            bool even);

struct Sample {
  QuantizedWeight weight;
  std::string description;
};

/// Each scheme in a few random shapes, with and without act-order and input multipliers.
[[nodiscard]] std::vector<Sample> sample_weights(Random& random);

void expect_same_weight(const QuantizedWeight& actual, const QuantizedWeight& expected);

}  // namespace narrowgauge::test
