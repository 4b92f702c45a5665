#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "narrowgauge/dtype.h"

// Moving elements about, knowing only their width.
namespace narrowgauge {

template <int bits>
using BitWidth = std::integral_constant<int, bits>;

/// Calls `body` with the type's `BitWidth`.
template <class Body>
void with_bit_width(DType type, const Body& body) {
  switch (bit_width(type)) {
    case 4:
      return body(BitWidth<4>{});
    case 8:
      return body(BitWidth<8>{});
    case 16:
      return body(BitWidth<16>{});
    case 32:
      return body(BitWidth<32>{});
    default:
      return body(BitWidth<64>{});
  }
}

/// The target must be filled in order: an even 4-bit element clears the nibble after it.
template <int bits>
void copy_element(const std::byte* source, std::int64_t from, std::byte* target, std::int64_t to) {
  if constexpr (bits == 4) {
    const std::byte nibble = (source[from >> 1] >> (4 * (from & 1))) & std::byte{0xF};
    target[to / 2] = to % 2 == 0 ? nibble : target[to / 2] | (nibble << 4);
  } else {
    std::memcpy(target + to * (bits / 8), source + from * (bits / 8), bits / 8);
  }
}

}  // namespace narrowgauge
