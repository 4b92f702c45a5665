#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "narrowgauge/tensor.h"

// Conversions between fp32 and every element type, on the host. Narrowing rounds once, to nearest
// even. Types of 8 bits or fewer saturate; those with no NaN take it to 0. Memory may be unaligned.
namespace narrowgauge {

/// Element `index` of an array of `type`.
[[nodiscard]] float load_number(const std::byte* array, DType type, std::int64_t index);
void store_number(std::byte* array, DType type, std::int64_t index, float value);

/// The first `values.size()` elements of an array of `type`. Storing an odd number of 4-bit codes
/// clears the rest of the last byte.
void load_numbers(const std::byte* array, DType type, std::span<float> values);
void store_numbers(std::byte* array, DType type, std::span<const float> values);

[[nodiscard]] float round_to(DType type, float value);

/// A dense host copy of a host tensor with any strides, in another type or the same.
[[nodiscard]] Tensor convert(const Tensor& tensor, DType type);

}  // namespace narrowgauge
