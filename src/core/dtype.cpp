#include "narrowgauge/dtype.h"

#include <array>
#include <cstddef>

#include "core/check.h"

namespace narrowgauge {
namespace {

struct Description {
  DType type;
  std::string_view name;
  int bits;
};

/// In the order of the enumeration.
constexpr auto kTypes = std::to_array<Description>({
    {DType::f32, "float32", 32},
    {DType::f16, "float16", 16},
    {DType::bf16, "bfloat16", 16},
    {DType::e4m3, "float8_e4m3fn", 8},
    {DType::i8, "int8", 8},
    {DType::i4, "int4", 4},
    {DType::u8, "uint8", 8},
    {DType::i32, "int32", 32},
    {DType::i64, "int64", 64},
    {DType::e5m2, "float8_e5m2", 8},
    {DType::e2m1, "float4_e2m1fn", 4},
    {DType::e8m0, "float8_e8m0fnu", 8},
});

}  // namespace

int bit_width(DType type) {
  return kTypes.at(static_cast<std::size_t>(type)).bits;
}

std::string_view name_of(DType type) {
  return kTypes.at(static_cast<std::size_t>(type)).name;
}

DType dtype_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Description& description : kTypes) {
    if (description.name == name) {
      return description.type;
    }
    known.push_back(description.name);
  }
  throw InvalidArgument(concat("unknown dtype '", name, "'; choose from ", comma_separated(known)));
}

}  // namespace narrowgauge
