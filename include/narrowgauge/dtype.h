#pragma once

#include <cstdint>
#include <string_view>

namespace narrowgauge {

/// Element types. `i4` is two's complement, two to a byte, low nibble first.
enum class DType : std::uint8_t { f32, f16, bf16, e4m3, i8, i4, u8, i32, i64 };

[[nodiscard]] int bit_width(DType type);

/// "float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "int4", "uint8", "int32" or "int64".
[[nodiscard]] std::string_view name_of(DType type);

/// The inverse of `name_of`.
[[nodiscard]] DType dtype_named(std::string_view name);

}  // namespace narrowgauge
