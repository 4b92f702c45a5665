#pragma once

#include <string_view>

#include "formats/blocks.h"

// Formats of activations that several tests use.
namespace narrowgauge::test {

constexpr Block kEachIndex = {.rows = Block::kWhole, .columns = 1};

constexpr Quantization kInt8Tokens = {.element = DType::i8};
constexpr Quantization kFp8Tokens = {.element = DType::e4m3};
constexpr Quantization kInt8Tensor = {.element = DType::i8, .block = kPerTensor};
constexpr Quantization kFp8Tensor = {.element = DType::e4m3, .block = kPerTensor};
constexpr Quantization kFp8Groups = {.element = DType::e4m3, .block = {.columns = 128}};

[[nodiscard]] constexpr Quantization with_zeros(Quantization quantization,
                                                ZeroPoints kind = ZeroPoints::integer) {
  quantization.zero_points = kind;
  return quantization;
}

[[nodiscard]] constexpr Quantization in_blocks(DType element, std::int64_t size, DType scale_type) {
  return {.element = element, .block = {.columns = size}, .scale_type = scale_type};
}

[[nodiscard]] constexpr Quantization mx(DType element, ScaleRule rule = ScaleRule::ratio_ceil) {
  Quantization quantization = in_blocks(element, 32, DType::e8m0);
  quantization.scale_rule = rule;
  return quantization;
}

[[nodiscard]] constexpr Quantization under(const Block& outer, Quantization quantization) {
  quantization.outer_block = std::optional(outer);
  return quantization;
}

[[nodiscard]] constexpr Quantization nvfp4(const Block& outer) {
  return under(outer, in_blocks(DType::e2m1, 16, DType::e4m3));
}

[[nodiscard]] inline Scheme without_activations(std::string_view name) {
  return {.weights = Scheme::named(name).weights};
}

[[nodiscard]] inline Scheme with_activations(std::string_view name,
                                             const Quantization& activations) {
  return {.weights = Scheme::named(name).weights, .activations = activations};
}

}  // namespace narrowgauge::test
