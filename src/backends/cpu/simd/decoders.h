#pragma once

#include "backends/cpu/simd/activations.h"

// A weight format is a decoder. It names the `Block` of activations that it is multiplied with, and
// `decode` turns one strip of a step's cells into the operand for each of `kParts` words of it.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

inline constexpr std::int64_t kPanelStrips = kPanelChannels / kStripLanes;

/// Floats and e4m3.
template <DType kType>
struct FloatDecoder {
  using Block = FloatBlock;
  static constexpr std::int64_t kCellBytes = element_bytes(kType);
  static constexpr int kParts = 1;

  static HWY_INLINE Strip<float> decode(const std::byte* cells, int /*part*/) {
    // The codes of a weight are never NaN.
    return kType == DType::e4m3 ? load_e4m3_strip<false>(cells) : load_strip_as(kType, cells);
  }
};

HWY_INLINE Strip<std::int32_t> load_cells(const std::byte* cells) {
  return load_strip(reinterpret_cast<const std::int32_t*>(cells));
}

/// Integer codes, for activations that are not quantized.
template <DType kType, int kBits>
struct WeightOnlyDecoder {
  using Block = FloatBlock;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr int kParts = 32 / kBits;

  static HWY_INLINE Strip<float> decode(const std::byte* cells, int part) {
    const Strip<std::int32_t> words = load_cells(cells);
    return {value(words[0], part), value(words[1], part)};
  }

 private:
  static HWY_INLINE Floats value(Ints words, int part) {
    const Ints codes = words ^ splat(static_cast<std::int32_t>(sign_bits(kType)));
    const Ints on_top = hn::ShiftLeftSame(codes, 32 - kBits * (part + 1));
    return hn::ConvertTo(kF32, hn::ShiftRight<32 - kBits>(on_top));
  }
};

using Int4Decoder = WeightOnlyDecoder<DType::i4, 4>;

/// int8 codes, left unsigned, for int8 activations.
struct IntegerDecoder {
  using Block = IntegerBlock;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr int kParts = 4 / kElementsPerWord;

  static HWY_INLINE Strip<std::int32_t> decode(const std::byte* cells, int part) {
    const Strip<std::int32_t> words = load_cells(cells);
    if constexpr (kParts == 1) {
      return words;
    }
    return {widen_bytes<std::uint8_t>(words[0], part), widen_bytes<std::uint8_t>(words[1], part)};
  }
};

template <class Decoder>
inline constexpr std::int64_t kStepBytes = Decoder::kCellBytes* kPanelChannels;

/// Calls `body` with the decoder of a weight.
template <class Body>
auto with_decoder(const WeightSpec& spec, const Body& body) {
  switch (spec.element) {
    case DType::f16:
      return body(FloatDecoder<DType::f16>());
    case DType::bf16:
      return body(FloatDecoder<DType::bf16>());
    case DType::e4m3:
      return body(FloatDecoder<DType::e4m3>());
    case DType::i4:
      return body(Int4Decoder());
    case DType::i8:
      return spec.scheme.activations ? body(IntegerDecoder())
                                     : body(WeightOnlyDecoder<DType::i8, 8>());
    default:
      return body(FloatDecoder<DType::f32>());
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
