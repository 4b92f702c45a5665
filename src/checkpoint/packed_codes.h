#pragma once

#include <cstdint>

#include "formats/weight_part.h"

// From producers' packings of small integers to dense signed codes. Matrices may have any strides.
namespace narrowgauge {

/// Unsigned fields of 1 to 8 bits along rows of int32 words, lowest bits first. A field is its
/// code plus 2^(bits - 1).
struct BitFields {
  int bits = 4;
  /// Whether a field that does not fit in the rest of its word moves to the next, or straddles.
  bool padded = false;

  [[nodiscard]] std::int64_t words_for(std::int64_t fields) const;
  /// The narrowest type that holds the codes.
  [[nodiscard]] DType element() const { return bits <= 4 ? DType::i4 : DType::i8; }
};

/// The first `count` codes of each row, as `type`: i8, or i4 if they fit.
[[nodiscard]] Tensor unpack_columns(const Tensor& words, BitFields fields, std::int64_t count,
                                    DType type);

/// A part of those, as `fields.element()`. This and the others that take a part read only its
/// words.
[[nodiscard]] Tensor unpack_columns(const Tensor& words, BitFields fields, const WeightPart& part);

/// i4 `[8R, C]` from i32 `[R, C]`, whose words hold eight rows' unsigned codes in AWQ's order.
[[nodiscard]] Tensor unpack_awq_rows(const Tensor& words);
[[nodiscard]] Tensor unpack_awq_rows(const Tensor& words, const WeightPart& part);

/// Of i4 `[2R, C]`, from u8 `[R, C]`, whose bytes hold two rows' signed codes, the even row's low.
[[nodiscard]] Tensor unpack_row_pairs(const Tensor& bytes, const WeightPart& part);

}  // namespace narrowgauge
