#pragma once

#include "backends/cpu/simd/activations.h"
#include "backends/cpu/simd/small_integers.h"

// A weight format is a decoder. It names the `Block` of activations that it is multiplied with, and
// `decode` turns one strip of a step's cells into the operand for each of `kParts` words of it.
// Float operands count in `kUnit`s.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

inline constexpr std::int64_t kPanelStrips = kPanelChannels / kStripLanes;

/// Floats and e4m3.
template <DType kType>
struct FloatDecoder {
  using Block = FloatBlock;
  static constexpr std::int64_t kCellBytes = element_bytes(kType);
  static constexpr int kParts = 1;
  static constexpr float kUnit = kType == DType::e4m3 ? kE4m3Unit : 1;

  static HWY_INLINE Strip<float> decode(const std::byte* cells, int /*part*/) {
    // The codes of a weight are never NaN.
    return kType == DType::e4m3 ? load_e4m3_strip<false>(cells) : load_strip_as(kType, cells);
  }
};

HWY_INLINE Strip<std::int32_t> load_cells(const std::byte* cells) {
  return load_strip(reinterpret_cast<const std::int32_t*>(cells));
}

/// Integer or e2m1 codes, for float activations.
template <class Codes>
struct WeightOnlyDecoder {
  using Block = FloatBlock;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr int kParts = 4 * Codes::kParts;
  static constexpr float kUnit = Codes::kUnit;

  static HWY_INLINE Strip<float> decode(const std::byte* cells, int part) {
    const Strip<std::int32_t> words = load_cells(cells);
    return {value(words[0], part), value(words[1], part)};
  }

 private:
  static HWY_INLINE Floats value(Ints words, int part) {
    const auto biased = hn::BitCast(kU8, Codes::bytes(words, part / 4));
    const Ints bytes = hn::BitCast(kI32, biased - hn::Set(kU8, Codes::kBias));
    return hn::ConvertTo(kF32, hn::ShiftRight<24>(hn::ShiftLeftSame(bytes, 24 - 8 * (part % 4))));
  }
};

/// int8 codes, left unsigned, for int8 activations.
struct IntegerDecoder {
  using Block = IntegerBlock;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr int kParts = 4 / kElementsPerWord;
  static constexpr float kUnit = 1;

  static HWY_INLINE Strip<std::int32_t> decode(const std::byte* cells, int part) {
    return operand(load_cells(cells), part);
  }

  static HWY_INLINE Strip<std::int32_t> operand(const Strip<std::int32_t>& bytes, int part) {
    if constexpr (kParts == 1) {
      return bytes;
    }
    return {widen_bytes<std::uint8_t>(bytes[0], part), widen_bytes<std::uint8_t>(bytes[1], part)};
  }
};

/// int4 codes for int8 activations: (code - zero) x scale is an int8 code.
class TwoLevelDecoder {
 public:
  using Block = IntegerBlock;
  static constexpr std::int64_t kCellBytes = 4;
  static constexpr int kParts = 2 * IntegerDecoder::kParts;

  HWY_INLINE TwoLevelDecoder(const Strip<std::int32_t>& scales, const Strip<std::int32_t>& zeros)
      : scales_(scales), addends_{addend(scales[0], zeros[0]), addend(scales[1], zeros[1])} {}

  /// Every byte of the result lies in 0 to 255, so one 32-bit product serves all four.
  [[nodiscard]] HWY_INLINE Strip<std::int32_t> decode(const std::byte* cells, int part) const {
    const Strip<std::int32_t> words = load_cells(cells);
    const auto bytes = [&](int half) {
      return nibbles(words[half], part / IntegerDecoder::kParts) * scales_[half] + addends_[half];
    };
    return IntegerDecoder::operand({bytes(0), bytes(1)}, part % IntegerDecoder::kParts);
  }

 private:
  static HWY_INLINE Ints addend(Ints scale, Ints zero) {
    const Ints byte = splat(Int8Codes::kBias) - (zero + splat(Int4Codes::kBias)) * scale;
    return byte * splat(0x01010101);
  }

  Strip<std::int32_t> scales_;
  Strip<std::int32_t> addends_;
};

/// What a decoder's operands, or sums of them, stand for.
template <class Decoder, class Values>
HWY_INLINE Values in_units(const Values& values) {
  if constexpr (Decoder::kUnit == 1) {
    return values;
  } else {
    return times(values, splat_strip(Decoder::kUnit));
  }
}

template <class Decoder>
inline constexpr std::int64_t kStepBytes = (Decoder::kCellBytes * kPanelChannels);

/// Calls `body` with the decoder of a product's weight, as a `std::type_identity`.
template <class Body>
auto with_decoder(const Matmul::Problem& problem, const Body& body) {
  using std::type_identity;
  const bool integer_input = problem.input == DType::i8;
  switch (problem.weight.element) {
    case DType::f16:
      return body(type_identity<FloatDecoder<DType::f16>>());
    case DType::bf16:
      return body(type_identity<FloatDecoder<DType::bf16>>());
    case DType::e4m3:
      return body(type_identity<FloatDecoder<DType::e4m3>>());
    case DType::e2m1:
      return body(type_identity<WeightOnlyDecoder<E2m1Codes>>());
    case DType::i4:
      return integer_input ? body(type_identity<TwoLevelDecoder>())
                           : body(type_identity<WeightOnlyDecoder<Int4Codes>>());
    case DType::i8:
      return integer_input ? body(type_identity<IntegerDecoder>())
                           : body(type_identity<WeightOnlyDecoder<Int8Codes>>());
    default:
      return body(type_identity<FloatDecoder<DType::f32>>());
  }
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
