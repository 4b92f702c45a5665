// Codes as GPTQ, AWQ and compressed-tensors keep them: unsigned, and packed into int32 words.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/selection.h"
#include "narrowgauge/interchange.h"

namespace narrowgauge {
namespace {

struct WordLayout {
  int bits = 4;
  std::int64_t codes = 8;
  /// The lowest bit of each code.
  std::array<int, 8> shifts = {};
};

WordLayout layout_of(WordPacking packing) {
  switch (packing) {
    case WordPacking::bits8:
      return {.bits = 8, .codes = 4, .shifts = {0, 8, 16, 24}};
    case WordPacking::awq:
      return {.shifts = {0, 16, 4, 20, 8, 24, 12, 28}};
    default:
      return {.shifts = {0, 4, 8, 12, 16, 20, 24, 28}};
  }
}

Tensor allocate_like(const Tensor& tensor, DType type, std::int64_t columns) {
  Shape shape = tensor.shape();
  shape.back() = columns;
  return Tensor::allocate(type, shape);
}

Workload rows_in(const Tensor& tensor) {
  return {.items = rows_of(tensor), .item_cost = columns_of(tensor)};
}

/// `codes` with plain rows, once they are known to be unsigned numbers of `bits` bits.
Tensor checked_codes(const Tensor& codes, int bits, std::string_view operation) {
  require_host_axes(codes, 1, operation);
  require(bits == 4 || bits == 8, operation, ": codes must have 4 or 8 bits, got ", bits);
  require(codes.dtype() == DType::u8, operation, ": codes must be uint8, got ", codes.dtype());
  Tensor plain = with_plain_rows(codes);
  const Matrix matrix = as_matrix(plain, operation);
  parallel_for(rows_in(plain), [&](std::int64_t row) {
    std::uint8_t largest = 0;
    for (const std::uint8_t code : std::span(matrix.row<std::uint8_t>(row), columns_of(plain))) {
      largest = std::max(largest, code);
    }
    require(largest < (1 << bits), operation, ": codes of ", bits, " bits must be below ",
            1 << bits, ", got ", int{largest}, " in row ", row);
  });
  return plain;
}

}  // namespace

Tensor unpack_int32(const Tensor& words, WordPacking packing) {
  require_host_axes(words, 1, "unpack_int32");
  require(words.dtype() == DType::i32, "unpack_int32: words must be int32, got ", words.dtype());
  const WordLayout layout = layout_of(packing);
  const Tensor plain = with_plain_rows(words);
  Tensor codes = allocate_like(words, DType::u8, columns_of(words) * layout.codes);
  const Matrix source = as_matrix(plain, "unpack_int32");
  const Matrix target = as_matrix(codes, "unpack_int32");
  parallel_for(rows_in(codes), [&, layout](std::int64_t row) {
    auto* code = target.row<std::uint8_t>(row);
    for (const std::uint32_t word : std::span(source.row<std::uint32_t>(row), columns_of(words))) {
      for (const int shift : std::span(layout.shifts).first(layout.codes)) {
        *code++ = (word >> shift) & ((1U << layout.bits) - 1);
      }
    }
  });
  return codes;
}

Tensor pack_int32(const Tensor& codes, WordPacking packing) {
  const WordLayout layout = layout_of(packing);
  const Tensor plain = checked_codes(codes, layout.bits, "pack_int32");
  require(columns_of(codes) % layout.codes == 0, "pack_int32: the last axis must be a multiple of ",
          layout.codes, ", got ", codes.shape());
  Tensor words = allocate_like(codes, DType::i32, columns_of(codes) / layout.codes);
  const Matrix source = as_matrix(plain, "pack_int32");
  const Matrix target = as_matrix(words, "pack_int32");
  parallel_for(rows_in(codes), [&, layout](std::int64_t row) {
    const auto* code = source.row<std::uint8_t>(row);
    for (std::uint32_t& word : std::span(target.row<std::uint32_t>(row), columns_of(words))) {
      std::uint32_t fields = 0;
      for (const int shift : std::span(layout.shifts).first(layout.codes)) {
        fields |= std::uint32_t{*code++} << shift;
      }
      word = fields;
    }
  });
  return words;
}

Tensor to_signed(const Tensor& codes, int bits, DType type) {
  const Tensor plain = checked_codes(codes, bits, "to_signed");
  require(type == DType::i8 || (type == DType::i4 && bits == 4),
          "to_signed: the result must be int8, or int4 for 4 bits; got ", type, " for ", bits);
  const auto middle = static_cast<float>(1 << (bits - 1));
  Tensor result = Tensor::allocate(type, codes.shape());
  parallel_for(rows_in(codes), [&](std::int64_t row) {
    std::vector<float> values = load_row(plain, row);
    for (float& value : values) {
      value -= middle;
    }
    store_row(result, row, values);
  });
  return result;
}

Tensor zero_offsets(const Tensor& zeros, const Tensor& scales, int bits) {
  const Tensor plain_zeros = checked_codes(zeros, bits, "zero_offsets");
  require_host_axes(scales, 1, "zero_offsets");
  require(is_float(scales.dtype()) && scales.shape() == zeros.shape(),
          "zero_offsets: the scales must be float32, float16 or bfloat16 ", zeros.shape(), ", got ",
          scales.dtype(), " ", scales.shape());
  const Tensor plain_scales = with_plain_rows(scales);
  const auto middle = static_cast<float>(1 << (bits - 1));
  Tensor result = Tensor::allocate(scales.dtype(), scales.shape());
  parallel_for(rows_in(zeros), [&](std::int64_t row) {
    const std::vector<float> steps = load_row(plain_scales, row);
    std::vector<float> values = load_row(plain_zeros, row);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = round_to(scales.dtype(), (middle - values[i]) * steps[i]);
      require(std::isfinite(values[i]), "zero_offsets: offsets must be finite in ", scales.dtype(),
              ", got ", values[i], " from the scale ", steps[i], " at [", row, ", ", i, "]");
    }
    store_row(result, row, values);
  });
  return result;
}

}  // namespace narrowgauge
