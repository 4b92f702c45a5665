#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

// One struct per element type, with its `Bits` and the casts from and to fp32. The casts have no
// branches, so that loops over them are vectorised.
namespace narrowgauge::codecs {

constexpr std::int32_t kSign = std::numeric_limits<std::int32_t>::min();
constexpr std::int32_t kInfinity = 0x7F800000;
constexpr int kMantissaBits = 23;
constexpr std::int32_t kMantissaMask = (1 << kMantissaBits) - 1;
constexpr int kBias = 127;

constexpr std::int32_t bits_of(float value) {
  return std::bit_cast<std::int32_t>(value);
}
constexpr float float_of(std::int32_t bits) {
  return std::bit_cast<float>(bits);
}

/// Magnitudes are ordered like these integers, with NaN above infinity.
constexpr std::int32_t magnitude_of(float value) {
  return bits_of(value) & ~kSign;
}

/// Unlike `?:`, it gives the compiler no branch to move floating-point work into.
constexpr std::int32_t select(bool condition, std::int32_t yes, std::int32_t no) {
  const std::int32_t mask = -static_cast<std::int32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

/// Drops the low `count` bits, to nearest even.
constexpr std::int32_t round_off(std::int32_t bits, int count) {
  const std::int32_t odd = (bits >> count) & 1;
  return (bits + (1 << (count - 1)) - 1 + odd) >> count;
}

/// The finite magnitudes of a float with a narrower exponent than fp32's.
template <int mantissa_bits, int bias>
struct SmallFloat {
  static constexpr int kDropped = kMantissaBits - mantissa_bits;
  static constexpr std::int32_t kRebias = (kBias - bias) << kMantissaBits;
  static constexpr std::int32_t kSmallestNormal = kRebias + (1 << kMantissaBits);
  /// The fp32 number whose last place is worth one subnormal: adding it rounds to them.
  static constexpr std::int32_t kAnchor = kSmallestNormal + (kDropped << kMantissaBits);

  static std::int32_t narrow(std::int32_t magnitude) {
    const std::int32_t subnormal = bits_of(float_of(magnitude) + float_of(kAnchor)) - kAnchor;
    return select(magnitude < kSmallestNormal, subnormal, round_off(magnitude - kRebias, kDropped));
  }

  static std::int32_t widen(std::int32_t code) {
    const std::int32_t subnormal = bits_of(float_of(kAnchor + code) - float_of(kAnchor));
    return select(code < (1 << mantissa_bits), subnormal, (code << kDropped) + kRebias);
  }

  /// Anything above `limit`, NaN included, narrows as `limit` does.
  static std::int32_t narrow(std::int32_t magnitude, float limit) {
    return narrow(select(magnitude < bits_of(limit), magnitude, bits_of(limit)));
  }
};

struct F32 {
  using Bits = float;

  static float decode(Bits bits) { return bits; }
  static Bits encode(float value) { return value; }
};

struct BF16 {
  using Bits = std::uint16_t;

  static float decode(Bits bits) { return float_of(bits << 16); }

  static Bits encode(float value) {
    const std::int32_t magnitude = magnitude_of(value);
    const std::int32_t rounded = round_off(std::min(magnitude, kInfinity), 16);
    const std::int32_t sign = (bits_of(value) >> 16) & 0x8000;
    return static_cast<Bits>(sign | select(magnitude > kInfinity, 0x7FC0, rounded));
  }
};

struct F16 {
  using Bits = std::uint16_t;
  using Finite = SmallFloat<10, 15>;

  static float decode(Bits bits) {
    const std::int32_t code = bits & 0x7FFF;
    const std::int32_t special = select(code >= 0x7C00, kInfinity, 0);
    return float_of(((bits << 16) & kSign) | special | Finite::widen(code));
  }

  static Bits encode(float value) {
    const std::int32_t magnitude = magnitude_of(value);
    const std::int32_t rounded = Finite::narrow(magnitude, 65536);  // which narrows to infinity
    const std::int32_t sign = (bits_of(value) >> 16) & 0x8000;
    return static_cast<Bits>(sign | select(magnitude > kInfinity, 0x7E00, rounded));
  }
};

/// Saturates, infinity too, and keeps NaN.
template <class Fp8>
inline std::uint8_t encode_fp8(float value) {
  const std::int32_t magnitude = magnitude_of(value);
  const std::int32_t rounded = Fp8::Finite::narrow(magnitude, Fp8::kLargest);
  const std::int32_t sign = (bits_of(value) >> 24) & 0x80;
  return static_cast<std::uint8_t>(sign | select(magnitude > kInfinity, Fp8::kNan, rounded));
}

struct E4M3 {
  using Bits = std::uint8_t;
  using Finite = SmallFloat<3, 7>;

  static constexpr float kLargest = 448;
  static constexpr std::int32_t kNan = 0x7F;

  static float decode(Bits bits) {
    const std::int32_t code = bits & 0x7F;
    const std::int32_t special = select(code == kNan, kInfinity, 0);
    return float_of(((bits << 24) & kSign) | special | Finite::widen(code));
  }

  static Bits encode(float value) { return encode_fp8<E4M3>(value); }
};

struct E5M2 {
  using Bits = std::uint8_t;
  using Finite = SmallFloat<2, 15>;

  static constexpr float kLargest = 57344;
  static constexpr std::int32_t kNan = 0x7F;

  static float decode(Bits bits) { return F16::decode(static_cast<F16::Bits>(bits << 8)); }

  static Bits encode(float value) { return encode_fp8<E5M2>(value); }
};

/// One code, in the low nibble of a byte.
struct E2M1 {
  using Bits = std::uint8_t;
  using Finite = SmallFloat<1, 1>;

  static constexpr float kLargest = 6;

  static float decode(Bits bits) { return float_of(((bits & 8) << 28) | Finite::widen(bits & 7)); }

  static Bits encode(float value) {
    const std::int32_t magnitude = magnitude_of(value);
    const std::int32_t rounded = Finite::narrow(magnitude, kLargest);
    const std::int32_t sign = (bits_of(value) >> 28) & 8;
    return static_cast<Bits>(select(magnitude > kInfinity, 0, sign | rounded));
  }
};

/// A power of two, with no sign and no zero.
struct E8M0 {
  using Bits = std::uint8_t;

  static constexpr std::int32_t kNan = 0xFF;
  /// The mantissa bit that makes byte 0 the subnormal 2^-127, and byte 255 NaN.
  static constexpr std::int32_t kHalf = 1 << (kMantissaBits - 1);

  static float decode(Bits bits) {
    return float_of((bits << kMantissaBits) | select(bits == 0 || bits == kNan, kHalf, 0));
  }

  /// The power of two nearest to the magnitude. A tie goes up: 2 is the even significand.
  static Bits encode(float value) {
    const std::int32_t magnitude = magnitude_of(value);
    const std::int32_t normal = (std::min(magnitude, bits_of(0x1p127F)) + kHalf) >> kMantissaBits;
    const std::int32_t rounded = select(magnitude < bits_of(0x1.8p-127F), 0, normal);
    return static_cast<Bits>(select(magnitude > kInfinity, kNan, rounded));
  }
};

template <class Storage, int lowest, int highest>
struct SmallInteger {
  using Bits = Storage;

  static float decode(Bits bits) { return bits; }

  static Bits encode(float value) {
    constexpr float kAnchor = 0x1.8p23F;  // its last place is worth 1, so adding it rounds
    const std::int32_t magnitude = magnitude_of(value);
    const std::int32_t limit =
        select(bits_of(value) < 0, bits_of(float{-lowest}), bits_of(float{highest}));
    const std::int32_t clamped = select(magnitude < limit, magnitude, limit);
    const float bounded = float_of((bits_of(value) & kSign) | clamped);
    const std::int32_t rounded = bits_of(bounded + kAnchor) - bits_of(kAnchor);
    return static_cast<Bits>(select(magnitude > kInfinity, 0, rounded));
  }
};

using I8 = SmallInteger<std::int8_t, -128, 127>;
using U8 = SmallInteger<std::uint8_t, 0, 255>;

/// One code, sign-extended to a byte.
using I4 = SmallInteger<std::int8_t, -8, 7>;

/// Indices. They are never converted in bulk, so these casts may branch.
template <class Storage>
struct WideInteger {
  using Bits = Storage;

  static float decode(Bits bits) { return static_cast<float>(bits); }

  static Bits encode(float value) {
    constexpr auto kLowest = static_cast<float>(std::numeric_limits<Bits>::min());
    if (value >= -kLowest) {
      return std::numeric_limits<Bits>::max();
    }
    return std::isnan(value) ? 0 : static_cast<Bits>(std::nearbyint(std::max(value, kLowest)));
  }
};

}  // namespace narrowgauge::codecs
