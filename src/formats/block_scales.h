#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/codecs.h"
#include "narrowgauge/scheme.h"

// How the largest magnitude of a block, amax, becomes its scale in the MX formats and in NVFP4.
namespace narrowgauge {

/// The largest finite value of i4, i8, e2m1, e4m3 or e5m2.
[[nodiscard]] constexpr float largest_code(DType element) {
  switch (element) {
    case DType::i4:
      return 7;
    case DType::i8:
      return 127;
    case DType::e2m1:
      return codecs::E2M1::kLargest;
    case DType::e5m2:
      return codecs::E5M2::kLargest;
    default:
      return codecs::E4M3::kLargest;
  }
}

/// The least fp32 mantissa field of amax for which a rule adds 1 to `floor(log2(amax)) - emax`.
[[nodiscard]] constexpr std::int32_t mx_carry_mantissa(DType element, ScaleRule rule) {
  switch (rule) {
    case ScaleRule::ratio_ceil:
      return (codecs::bits_of(largest_code(element)) & codecs::kMantissaMask) + 1;
    case ScaleRule::rounded:
      return codecs::bits_of(1.75F) & codecs::kMantissaMask;
    case ScaleRule::ceil:
      return 1;
    default:
      return codecs::kMantissaMask + 1;
  }
}

/// The e8m0 byte of a block, whose codes are `cast(x / scale)`: 0 for a block of zeros, and NaN for
/// one that is not finite. It works on bits, since `log2` is one too low just above a power of two.
[[nodiscard]] constexpr std::uint8_t mx_scale_byte(float amax, DType element, ScaleRule rule) {
  const std::int32_t bits = codecs::magnitude_of(amax);
  if (bits >= codecs::kInfinity) {
    return codecs::E8M0::kNan;
  }
  const int emax =
      (codecs::bits_of(largest_code(element)) >> codecs::kMantissaBits) - codecs::kBias;
  const int carry = (bits & codecs::kMantissaMask) >= mx_carry_mantissa(element, rule) ? 1 : 0;
  return static_cast<std::uint8_t>(std::max((bits >> codecs::kMantissaBits) - emax + carry, 0));
}

constexpr float kSmallestE4m3Scale = 0x1p-9F;

/// Times any e4m3 scale, it is still a normal fp32 number.
constexpr float kSmallestOuterScale = 0x1p-117F;

/// The fp32 scale above e4m3 block scales, from the amax of all the blocks: NVFP4's amax / 2688.
[[nodiscard]] constexpr float outer_scale_of(float amax, DType element) {
  return std::max(amax / (largest_code(element) * codecs::E4M3::kLargest), kSmallestOuterScale);
}

/// The e4m3 byte of a block, whose codes are `cast(x / (scale * outer))`. It is never zero.
[[nodiscard]] inline std::uint8_t e4m3_scale_byte(float amax, DType element, float outer) {
  return codecs::E4M3::encode(std::max(amax / (largest_code(element) * outer), kSmallestE4m3Scale));
}

}  // namespace narrowgauge
