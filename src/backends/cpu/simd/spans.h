#pragma once

#include <bit>
#include <span>

#include "backends/cpu/simd/vectors.h"
#include "narrowgauge/dtype.h"

// Steps over fp32 values that lie in the cache. An operation reads memory once, chains such steps,
// and writes once, so that types and options are chosen between loops and not inside them.
//
// Every span here is followed by `kSpanSlack` floats that a step may read and overwrite.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

inline constexpr std::int64_t kSpanSlack = kStripLanes;

/// Converts an array of any float type, code type or i32, touching no byte outside it.
void read_floats(const std::byte* source, DType type, std::span<float> values);

/// The reverse, without i32. A last odd 4-bit code clears the rest of its byte.
void write_floats(std::span<const float> values, DType type, std::byte* destination);

/// Replaces each vector of `values` with `step(vector, its index)`.
template <class Step>
HWY_INLINE void update_each(std::span<float> values, const Step step) {
  for (std::int64_t index = 0; index < std::ssize(values); index += kLanes) {
    store(step(load(&values[index]), index), &values[index]);
  }
}

/// Lane by lane, `combine`s `start` with the `term` of every vector, in a fixed order. `start` is
/// used many times over, so it must be neutral.
template <class Term, class Combine>
HWY_INLINE Floats fold(std::span<const float> values, float start, const Term term,
                       const Combine combine) {
  // Independent chains hide the latency of `combine`.
  constexpr int kChains = 4;
  std::array<Floats, kChains> chains = {splat(start), splat(start), splat(start), splat(start)};
  const std::int64_t size = std::ssize(values);
  std::int64_t index = 0;
  for (; index + kChains * kLanes <= size; index += kChains * kLanes) {
    NARROWGAUGE_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      chains[chain] = combine(chains[chain], term(load(&values[index + chain * kLanes])));
    }
  }
  Floats result = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  for (; index + kLanes <= size; index += kLanes) {
    result = combine(result, term(load(&values[index])));
  }
  if (index < size) {
    result = combine(result, first_lanes(size - index, term(load(&values[index])), start));
  }
  return result;
}

/// The sum of `term(x)`.
template <class Term>
HWY_INLINE float sum_over(std::span<const float> values, const Term term) {
  return sum_of(fold(values, 0, term, [&](Floats a, Floats b) { return a + b; }));
}

HWY_INLINE float mean_of(std::span<const float> values) {
  return sum_over(values, [&](Floats x) { return x; }) / static_cast<float>(values.size());
}

HWY_INLINE float mean_square_about(float centre, std::span<const float> values) {
  const auto square = [=](Floats x) { return (x - splat(centre)) * (x - splat(centre)); };
  return sum_over(values, square) / static_cast<float>(values.size());
}

/// The greatest `term(x)`, none of which may be NaN.
template <class Term>
HWY_INLINE float greatest_of(std::span<const float> values, const Term term) {
  return max_of(fold(values, -kInfinity, term, [&](Floats a, Floats b) { return hn::Max(a, b); }));
}

/// The larger of two magnitudes, and NaN if either is.
HWY_INLINE Floats larger_magnitude(Floats a, Floats b) {
  return hn::BitCast(kF32, hn::Max(hn::BitCast(kI32, a), hn::BitCast(kI32, b)));
}

/// NaN if any value is, or if the magnitude `at_least` is.
HWY_INLINE float largest_magnitude(std::span<const float> values, float at_least = 0) {
  const Floats largest = fold(
      values, at_least, [&](Floats x) { return hn::Abs(x); },
      [&](Floats a, Floats b) { return larger_magnitude(a, b); });
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, hn::BitCast(kI32, largest))));
}

HWY_INLINE Floats divide_or_zero(Floats values, Floats divisors) {
  return hn::IfThenZeroElse(divisors == splat(0.0F), values / divisors);
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
