#pragma once

#include <cstdint>
#include <span>

// Writes the rows that `BitRows` reads.
namespace narrowgauge {

constexpr std::int64_t kWordBits = 32;

inline void set_bit(std::span<std::uint32_t> words, std::int64_t bit) {
  words[bit / kWordBits] |= std::uint32_t{1} << bit % kWordBits;
}

/// Sets the bit of each flag that is not 0, and leaves the others alone.
inline void set_bits(std::span<std::uint32_t> words, std::span<const std::uint8_t> flags) {
  for (std::int64_t bit = 0; bit < std::ssize(flags); ++bit) {
    if (flags[bit] != 0) {
      set_bit(words, bit);
    }
  }
}

}  // namespace narrowgauge
