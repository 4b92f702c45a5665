#pragma once

#include <numbers>
#include <optional>

#include "backends/cpu/simd/vectors.h"
#include "ops/matmul.h"

// Elementary functions to within a few units of fp32's last place. NaN gives NaN.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Coefficients run from the highest power down.
template <std::size_t kTerms>
HWY_INLINE Floats polynomial(Floats x, const std::array<float, kTerms>& coefficients) {
  Floats sum = splat(coefficients[0]);
  NARROWGAUGE_UNROLL
  for (std::size_t term = 1; term < kTerms; ++term) {
    sum = hn::MulAdd(sum, x, splat(coefficients[term]));
  }
  return sum;
}

/// e^x for x <= 0. Where it would be subnormal, and slow down what follows, it is exactly 0.
HWY_INLINE Floats exp_of_negative(Floats x) {
  // The first part of ln 2 is short enough for its product with the exponent to be exact.
  constexpr float kLn2High = 355.0F / 512;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  constexpr std::array kTaylor = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                  1.0F / 6,    1.0F / 2,   1.0F,       1.0F};
  // Adding this rounds to an integer, and leaves it, with an exponent's bias, in the low bits.
  const Floats rounder = splat(0x1.8p23F + 127);

  const Floats shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Floats exponent = shifted - rounder;
  const Floats rest =
      hn::NegMulAdd(exponent, splat(kLn2Low), hn::NegMulAdd(exponent, splat(kLn2High), x));
  const Floats power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  return hn::IfThenZeroElse(x < splat(-87.0F), polynomial(rest, kTaylor) * power);
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats one = splat(1.0F);
  const Floats small = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0.0F), small, one) / (one + small);
}

HWY_INLINE Floats hyperbolic_tangent(Floats x) {
  // Near 0 the quotient cancels, so the odd Taylor series takes over.
  constexpr std::array kTaylor = {21844.0F / 6081075, -1382.0F / 155925, 62.0F / 2835, -17.0F / 315,
                                  2.0F / 15,          -1.0F / 3,         1.0F};
  const Floats one = splat(1.0F);
  const Floats small = exp_of_negative(splat(-2.0F) * hn::Abs(x));
  const Floats quotient = hn::CopySignToAbs((one - small) / (one + small), x);
  return hn::IfThenElse(hn::Abs(x) < splat(0.4F), x * polynomial(x * x, kTaylor), quotient);
}

HWY_INLINE Floats soft_capped(Floats x, float cap) {
  return splat(cap) * hyperbolic_tangent(x * splat(1 / cap));
}

/// (1 + erf(x / sqrt(2))) / 2, without cancellation for negative x.
HWY_INLINE Floats normal_distribution(Floats x) {
  // The tail beyond |x| is e^(-x² / 2) t p(t). This p is a minimax fit, with relative error 5e-8.
  constexpr std::array kTail = {0.0265329778F, -0.156814873F, 0.304568708F,
                                -0.215677932F, 0.208785549F,  0.0298357755F,
                                0.104568362F,  0.0983964726F, 0.0998049155F};
  const Floats t = splat(4.0F) / (splat(4.0F) + hn::Abs(x));
  const Floats tail = exp_of_negative(splat(-0.5F) * x * x) * t * polynomial(t, kTail);
  return hn::IfThenElse(x < splat(0.0F), tail, splat(1.0F) - tail);
}

HWY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::identity:
      break;
    case Activation::relu:
      return hn::IfThenZeroElse(x < splat(0.0F), x);
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return x * normal_distribution(x);
    case Activation::gelu_tanh: {
      // (1 + tanh(u)) / 2 = sigmoid(2u)
      constexpr auto kSlope =
          static_cast<float>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
      return x * sigmoid(splat(kSlope) * x * hn::MulAdd(splat(0.044715F) * x, x, splat(1.0F)));
    }
  }
  return x;
}

HWY_INLINE Floats apply_gate(Activation activation, const std::optional<ClampedGate>& clamped,
                             Floats gate, Floats linear) {
  if (!clamped) {
    return activate(activation, gate) * linear;
  }
  const Floats g = no_more_than(clamped->limit, gate);
  const Floats u = no_more_than(clamped->limit, no_less_than(-clamped->limit, linear));
  return (u + splat(1.0F)) * g * sigmoid(splat(clamped->alpha) * g);
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
