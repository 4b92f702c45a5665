#include "backends/cpu/simd/spans.h"

#include <cstring>

#include "backends/cpu/simd/code_casts.h"
#include "core/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

constexpr bool is_nibble(DType type) {
  return type == DType::i4 || type == DType::e2m1;
}

constexpr std::int64_t strip_bytes(DType type) {
  if (is_nibble(type)) {
    return kStripLanes / 2;
  }
  return kStripLanes * element_bytes(type == DType::i32 ? DType::f32 : type);
}

HWY_INLINE Ints load_code_bytes(const std::byte* source) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(source);
  return hn::PromoteTo(kI32, hn::LoadU(kNarrow<std::uint8_t>, bytes));
}

HWY_INLINE void store_code_bytes(Ints codes, std::byte* destination) {
  hn::StoreU(truncate<std::uint8_t>(codes), kNarrow<std::uint8_t>,
             reinterpret_cast<std::uint8_t*>(destination));
}

template <DType kType>
HWY_INLINE void read_strip(const std::byte* source, float* values) {
  if constexpr (is_float(kType)) {
    store_strip(load_strip_as(kType, source), values);
  } else if constexpr (kType == DType::e4m3) {
    const Strip<float> units = load_e4m3_strip<true>(source);
    store_strip<float>({units[0] * splat(kE4m3Unit), units[1] * splat(kE4m3Unit)}, values);
  } else if constexpr (kType == DType::i32) {
    const auto integers = load_strip(reinterpret_cast<const std::int32_t*>(source));
    store_strip<float>({hn::ConvertTo(kF32, integers[0]), hn::ConvertTo(kF32, integers[1])},
                       values);
  } else if constexpr (is_nibble(kType)) {
    const Ints pairs = load_code_bytes(source);
    hn::StoreInterleaved2(from_codes<kType>(pairs & splat(0xF)),
                          from_codes<kType>(hn::ShiftRight<4>(pairs)), kF32, values);
  } else {
    store(from_codes<kType>(load_code_bytes(source)), values);
    store(from_codes<kType>(load_code_bytes(source + kLanes)), values + kLanes);
  }
}

template <DType kType>
HWY_INLINE void write_strip(const Strip<float>& values, std::byte* destination) {
  if constexpr (is_float(kType)) {
    store_as(kType, values[0], destination);
    store_as(kType, values[1], destination + strip_bytes(kType) / 2);
  } else if constexpr (is_nibble(kType)) {
    const Ints low = to_codes<kType>(hn::ConcatEven(kF32, values[1], values[0]));
    const Ints high = to_codes<kType>(hn::ConcatOdd(kF32, values[1], values[0]));
    store_code_bytes(low | hn::ShiftLeft<4>(high), destination);
  } else {
    store_code_bytes(to_codes<kType>(values[0]), destination);
    store_code_bytes(to_codes<kType>(values[1]), destination + kLanes);
  }
}

template <DType kType>
void read_strips(const std::byte* source, std::int64_t strips, float* values) {
  for (std::int64_t strip = 0; strip < strips; ++strip) {
    read_strip<kType>(source + strip * strip_bytes(kType), values + strip * kStripLanes);
  }
}

template <DType kType>
void write_strips(const float* values, std::int64_t strips, std::byte* destination) {
  for (std::int64_t strip = 0; strip < strips; ++strip) {
    write_strip<kType>(load_strip(values + strip * kStripLanes),
                       destination + strip * strip_bytes(kType));
  }
}

struct StripCasts {
  void (*read)(const std::byte* source, std::int64_t strips, float* values) = nullptr;
  void (*write)(const float* values, std::int64_t strips, std::byte* destination) = nullptr;
};

template <DType kType>
constexpr StripCasts kStripCasts = {.read = read_strips<kType>, .write = write_strips<kType>};

StripCasts strip_casts(DType type) {
  switch (type) {
    case DType::f16:
      return kStripCasts<DType::f16>;
    case DType::bf16:
      return kStripCasts<DType::bf16>;
    case DType::e4m3:
      return kStripCasts<DType::e4m3>;
    case DType::e5m2:
      return kStripCasts<DType::e5m2>;
    case DType::e2m1:
      return kStripCasts<DType::e2m1>;
    case DType::e8m0:
      return kStripCasts<DType::e8m0>;
    case DType::i8:
      return kStripCasts<DType::i8>;
    case DType::i4:
      return kStripCasts<DType::i4>;
    case DType::i32:
      return {.read = read_strips<DType::i32>};
    default:
      return kStripCasts<DType::f32>;
  }
}

}  // namespace

void read_floats(const std::byte* source, DType type, std::span<float> values) {
  const auto read = strip_casts(type).read;
  const std::int64_t strips = std::ssize(values) / kStripLanes;
  read(source, strips, values.data());
  if (const std::int64_t rest = std::ssize(values) % kStripLanes; rest > 0) {
    std::array<std::byte, sizeof(Strip<float>)> padded = {};
    std::memcpy(padded.data(), source + strips * strip_bytes(type), bytes_of(type, rest));
    read(padded.data(), 1, values.last(rest).data());
  }
}

void write_floats(std::span<const float> values, DType type, std::byte* destination) {
  const auto write = strip_casts(type).write;
  const std::int64_t strips = std::ssize(values) / kStripLanes;
  write(values.data(), strips, destination);
  if (const std::int64_t rest = std::ssize(values) % kStripLanes; rest > 0) {
    std::array<float, kStripLanes> padded = {};
    std::ranges::copy(values.last(rest), padded.begin());
    std::array<std::byte, sizeof(padded)> converted;
    write(padded.data(), 1, converted.data());
    std::memcpy(destination + strips * strip_bytes(type), converted.data(), bytes_of(type, rest));
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
