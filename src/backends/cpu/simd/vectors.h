#pragma once

// Everything in this folder is compiled once per instruction set; see cmake/cpu_targets.cmake. The
// portable set has 128-bit vectors and uses nothing but Highway.
#ifndef NARROWGAUGE_ISA
#define NARROWGAUGE_ISA portable
#if defined(__x86_64__)
#define HWY_BASELINE_TARGETS HWY_SSSE3
#elif defined(__aarch64__)
#define HWY_BASELINE_TARGETS HWY_NEON
#endif
#endif
#define HWY_COMPILE_ONLY_STATIC

#if defined(__aarch64__)
// NEON is always there, so no function needs a raised target. Highway's adds AES, and GCC then
// cannot inline a vector's constructor into the implicit one of a class that holds it.
#include <hwy/base.h>
#undef HWY_PUSH_ATTRIBUTES
#undef HWY_POP_ATTRIBUTES
#define HWY_PUSH_ATTRIBUTES(targets)
#define HWY_POP_ATTRIBUTES
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#define NARROWGAUGE_AVX (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)

/// For loops over registers, whose indices must become constants.
#define NARROWGAUGE_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<std::int32_t> kI32;
inline constexpr hn::ScalableTag<std::uint32_t> kU32;
inline constexpr hn::ScalableTag<std::int16_t> kI16;
inline constexpr hn::ScalableTag<std::uint16_t> kU16;
inline constexpr hn::ScalableTag<std::int8_t> kI8;
inline constexpr hn::ScalableTag<std::uint8_t> kU8;

/// As many narrower elements as there are floats in a vector.
template <class T>
inline constexpr hn::Rebind<T, hn::ScalableTag<float>> kNarrow;

template <class T>
using Vector = hn::Vec<hn::ScalableTag<T>>;
using Floats = Vector<float>;
using Ints = Vector<std::int32_t>;
using Shorts = Vector<std::int16_t>;

inline constexpr std::int64_t kLanes = HWY_LANES(float);

/// Two vectors of 32-bit lanes side by side: the width at which products work.
template <class T>
using Strip = std::array<Vector<T>, 2>;
inline constexpr std::int64_t kStripLanes = 2 * kLanes;

inline constexpr std::int64_t kCacheLine = 64;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) {
  return hn::Set(kF32, value);
}
HWY_INLINE Ints splat(std::int32_t value) {
  return hn::Set(kI32, value);
}

template <class T>
HWY_INLINE Vector<T> load(const T* source) {
  return hn::LoadU(hn::ScalableTag<T>(), source);
}

template <class T>
HWY_INLINE void store(Vector<T> values, T* destination) {
  hn::StoreU(values, hn::ScalableTag<T>(), destination);
}

template <class T>
HWY_INLINE Strip<T> load_strip(const T* source) {
  return {load(source), load(source + kLanes)};
}

template <class T>
HWY_INLINE void store_strip(const Strip<T>& strip, T* destination) {
  store(strip[0], destination);
  store(strip[1], destination + kLanes);
}

template <class T>
HWY_INLINE Strip<T> splat_strip(T value) {
  return {splat(value), splat(value)};
}

/// `values` in the first `count` lanes, which may be none or more than all, and `rest` after them.
HWY_INLINE Floats first_lanes(std::int64_t count, Floats values, float rest) {
  const auto mask = hn::FirstN(kF32, std::clamp<std::int64_t>(count, 0, kLanes));
  return hn::IfThenElse(mask, values, splat(rest));
}

/// These two leave NaN as it is, which `Max` and `Min` do on some instruction sets only.
HWY_INLINE Floats no_less_than(float bound, Floats values) {
  return hn::IfThenElse(values < splat(bound), splat(bound), values);
}
HWY_INLINE Floats no_more_than(float bound, Floats values) {
  return hn::IfThenElse(values > splat(bound), splat(bound), values);
}

HWY_INLINE float sum_of(Floats values) {
  return hn::GetLane(hn::SumOfLanes(kF32, values));
}
HWY_INLINE float max_of(Floats values) {
  return hn::GetLane(hn::MaxOfLanes(kF32, values));
}

/// The bits of a float's magnitude. They order as the magnitudes do, with NaN above infinity.
HWY_INLINE Ints magnitude_bits(Floats values) {
  return hn::BitCast(kI32, hn::Abs(values));
}

/// Asks for `bytes` at `distance` from `base`, which need not be inside any allocation.
HWY_INLINE void prefetch(const void* base, std::int64_t distance, std::int64_t bytes) {
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(base) + distance;
  for (std::int64_t offset = 0; offset < bytes; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + offset));
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
