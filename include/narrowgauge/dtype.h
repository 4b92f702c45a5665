#pragma once

#include <cstdint>
#include <string_view>

namespace narrowgauge {

/// Element types. `i4` (two's complement) and `e2m1` lie two to a byte, low nibble first. `e8m0` is
/// a scale: byte e means 2^(e - 127).
enum class DType : std::uint8_t { f32, f16, bf16, e4m3, i8, i4, u8, i32, i64, e5m2, e2m1, e8m0 };

[[nodiscard]] int bit_width(DType type);

/// As in NumPy and ml_dtypes: "float32", "bfloat16", "int4", "float8_e4m3fn", "float4_e2m1fn".
[[nodiscard]] std::string_view name_of(DType type);

/// The inverse of `name_of`.
[[nodiscard]] DType dtype_named(std::string_view name);

}  // namespace narrowgauge
