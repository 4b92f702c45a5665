#pragma once

#include "backends/cpu/simd/code_casts.h"
#include "backends/cpu/simd/spans.h"
#include "formats/block_scales.h"
#include "ops/encoding.h"

// The scales of BLOCKS in ops/scaling.h, with a block in each lane.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// `mx_scale_byte`, decoded.
HWY_INLINE Floats mx_scales(Floats largest, const Quantization& format) {
  const std::int32_t emax =
      (codecs::bits_of(largest_code(format.element)) >> codecs::kMantissaBits) - codecs::kBias;
  // Added to the bits, it carries into the exponent just when the rule adds 1.
  const std::int32_t carry =
      codecs::kMantissaMask + 1 - mx_carry_mantissa(format.element, format.scale_rule);
  const Ints bits = magnitude_bits(largest);
  const Ints exponent = hn::ShiftRight<codecs::kMantissaBits>(bits + splat(carry));
  const Ints bytes = hn::Max(exponent - splat(emax), splat(0));
  const auto is_finite = bits < splat(codecs::kInfinity);
  return from_codes<DType::e8m0>(hn::IfThenElse(is_finite, bytes, splat(codecs::E8M0::kNan)));
}

/// Of magnitudes. Powers of two, zero and NaN stay.
HWY_INLINE Floats next_power_of_two(Floats values) {
  // Subnormals are made normal meanwhile, which is exact both ways.
  const auto is_subnormal = values < splat(std::numeric_limits<float>::min());
  const Floats lift = hn::IfThenElse(is_subnormal, splat(power_of_two(24)), splat(1.0F));
  const Ints mantissa = splat(codecs::kMantissaMask);
  const Ints power = hn::AndNot(mantissa, hn::BitCast(kI32, values * lift) + mantissa);
  return hn::IfThenElse(hn::IsNaN(values), values, hn::BitCast(kF32, power) / lift);
}

struct BlockScaling {
  const Quantization& format;
  float outer = 1;
  bool power_of_two = false;

  /// Yet to be rounded to the scale type.
  [[nodiscard]] HWY_INLINE Floats scales(Floats largest) const {
    if (format.scale_type == DType::e8m0) {
      return mx_scales(largest / splat(outer), format);
    }
    const Floats range = splat(largest_code(format.element) * outer);
    if (format.scale_type == DType::e4m3) {
      return no_less_than(kSmallestE4m3Scale, largest / range);
    }
    Floats result = no_less_than(1e-10F, largest) / range;
    if (power_of_two) {
      result = next_power_of_two(result);
    }
    if (format.scale_type == DType::f16) {
      result = no_more_than(kLargestF16, no_less_than(kSmallestF16, result));
    }
    return result;
  }
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
