#include "checkpoint/packed_codes.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

constexpr int kWordBits = 32;
constexpr std::array kAwqShifts = {0, 16, 4, 20, 8, 24, 12, 28};

/// Fields as wide as their codes only need their top bits flipped.
void flip_signs(const std::uint8_t* fields, int bits, std::span<std::uint8_t> codes) {
  const std::uint8_t signs = bits == 4 ? 0x88 : 0x80;
  std::transform(fields, fields + codes.size(), codes.begin(),
                 [signs](std::uint8_t byte) { return byte ^ signs; });
}

void widen_fields(const std::uint32_t* words, BitFields fields, std::span<std::uint8_t> codes) {
  const std::uint32_t mask = (1U << fields.bits) - 1;
  const std::uint32_t middle = 1U << (fields.bits - 1);
  const int used_bits = fields.padded ? kWordBits - kWordBits % fields.bits : kWordBits;
  const std::uint64_t used = (std::uint64_t{1} << used_bits) - 1;

  std::uint64_t window = 0;
  int available = 0;
  for (std::uint8_t& code : codes) {
    if (available < fields.bits) {
      window |= (*words++ & used) << available;
      available += used_bits;
    }
    code = static_cast<std::uint8_t>((window & mask) - middle);
    window >>= fields.bits;
    available -= fields.bits;
  }
}

/// Two to a byte: the nibble at bit `shift` of each cell, with the bits of `flip` flipped.
template <class Cell>
void gather_nibbles(std::span<const Cell> cells, int shift, std::uint8_t flip,
                    std::uint8_t* codes) {
  const std::size_t pairs = cells.size() / 2;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const auto low = (cells[2 * pair] >> shift) & 0xF;
    const auto high = (cells[2 * pair + 1] >> shift) & 0xF;
    codes[pair] = static_cast<std::uint8_t>((low | high << 4) ^ flip);
  }
  if (cells.size() % 2 == 1) {
    codes[pairs] = ((cells.back() >> shift) ^ flip) & 0xF;
  }
}

/// Each cell holds a nibble of as many rows as there are `shifts`.
template <class Cell>
Tensor unpack_rows(const Tensor& packed, std::span<const int> shifts, std::uint8_t flip) {
  const Tensor plain = with_plain_rows(packed);
  const std::int64_t columns = columns_of(plain);
  const std::int64_t per_cell = std::ssize(shifts);
  Tensor codes = Tensor::allocate(DType::i4, {rows_of(plain) * per_cell, columns});
  const Matrix source = as_matrix(plain, "packed codes");
  const Matrix target = as_matrix(codes, "codes");
  parallel_for({.items = rows_of(codes), .item_cost = columns}, [&](std::int64_t row) {
    const std::span<const Cell> cells(source.row<Cell>(row / per_cell), columns);
    gather_nibbles(cells, shifts[row % per_cell], flip, target.row<std::uint8_t>(row));
  });
  return codes;
}

template <class Cell>
Tensor unpack_rows(const Tensor& packed, std::span<const int> shifts, std::uint8_t flip,
                   const WeightPart& part) {
  const std::int64_t per_cell = std::ssize(shifts);
  const Interval rows = part.outputs.widened(per_cell, rows_of(packed) * per_cell);
  const Tensor cells =
      part_of(packed, {{rows.first / per_cell, rows.count / per_cell}, part.inputs});
  return part_of(unpack_rows<Cell>(cells, shifts, flip), part.within({rows, part.inputs}));
}

}  // namespace

std::int64_t BitFields::words_for(std::int64_t fields) const {
  return padded ? ceil_div(fields, kWordBits / bits) : ceil_div(fields * bits, kWordBits);
}

Tensor unpack_columns(const Tensor& words, BitFields fields, std::int64_t count, DType type) {
  const Tensor plain = with_plain_rows(words);
  Tensor codes = Tensor::allocate(type, {rows_of(plain), count});
  const Matrix source = as_matrix(plain, "packed codes");
  const Matrix target = as_matrix(codes, "codes");
  parallel_for({.items = rows_of(plain), .item_cost = count}, [&](std::int64_t row) {
    const std::span<std::uint8_t> output(target.row<std::uint8_t>(row), bytes_of(type, count));
    if (fields.bits == bit_width(type)) {
      flip_signs(source.row<std::uint8_t>(row), fields.bits, output);
    } else if (type == DType::i8) {
      widen_fields(source.row<std::uint32_t>(row), fields, output);
    } else {
      std::vector<std::uint8_t> bytes(count);
      widen_fields(source.row<std::uint32_t>(row), fields, bytes);
      gather_nibbles<std::uint8_t>(bytes, 0, 0, output.data());
    }
  });
  return codes;
}

Tensor unpack_columns(const Tensor& words, BitFields fields, const WeightPart& part) {
  // After so many fields, one begins a word again.
  const std::int64_t period = fields.padded ? kWordBits / fields.bits : kWordBits;
  const Interval inputs = part.inputs.widened(period, part.inputs.end());
  const Interval cells = {fields.words_for(inputs.first), fields.words_for(inputs.count)};
  const Tensor codes =
      unpack_columns(part_of(words, {part.outputs, cells}), fields, inputs.count, fields.element());
  return part_of(codes, part.within({part.outputs, inputs}));
}

Tensor unpack_awq_rows(const Tensor& words) {
  return unpack_rows<std::uint32_t>(words, kAwqShifts, 0x88);
}

Tensor unpack_awq_rows(const Tensor& words, const WeightPart& part) {
  return unpack_rows<std::uint32_t>(words, kAwqShifts, 0x88, part);
}

Tensor unpack_row_pairs(const Tensor& bytes, const WeightPart& part) {
  constexpr std::array kShifts = {0, 4};
  return unpack_rows<std::uint8_t>(bytes, kShifts, 0, part);
}

}  // namespace narrowgauge
