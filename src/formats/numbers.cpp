#include "formats/numbers.h"

#include <array>
#include <cstring>

#include "formats/codecs.h"

namespace narrowgauge {
namespace {

template <class Codec>
void load_whole_bytes(const std::byte* array, std::span<float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    typename Codec::Bits bits;
    std::memcpy(&bits, array + i * sizeof(bits), sizeof(bits));
    values[i] = Codec::decode(bits);
  }
}

template <class Codec>
void store_whole_bytes(std::byte* array, std::span<const float> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    const typename Codec::Bits bits = Codec::encode(values[i]);
    std::memcpy(array + i * sizeof(bits), &bits, sizeof(bits));
  }
}

template <class Codec>
float decode_nibble(std::byte pair, int position) {
  const int nibble = (std::to_integer<int>(pair) >> (4 * position)) & 0xF;
  return Codec::decode(static_cast<typename Codec::Bits>((nibble ^ 8) - 8));
}

template <class Codec>
std::byte encode_nibble(float value, int position) {
  return static_cast<std::byte>((Codec::encode(value) & 0xF) << (4 * position));
}

template <class Codec>
void load_nibbles(const std::byte* array, std::span<float> values) {
  const std::size_t pairs = values.size() / 2;
  for (std::size_t i = 0; i < pairs; ++i) {
    const std::byte pair = array[i];
    values[2 * i] = decode_nibble<Codec>(pair, 0);
    values[2 * i + 1] = decode_nibble<Codec>(pair, 1);
  }
  if (values.size() % 2 == 1) {
    values.back() = decode_nibble<Codec>(array[pairs], 0);
  }
}

template <class Codec>
void store_nibbles(std::byte* array, std::span<const float> values) {
  const std::size_t pairs = values.size() / 2;
  for (std::size_t i = 0; i < pairs; ++i) {
    array[i] = encode_nibble<Codec>(values[2 * i], 0) | encode_nibble<Codec>(values[2 * i + 1], 1);
  }
  if (values.size() % 2 == 1) {
    array[pairs] = encode_nibble<Codec>(values.back(), 0);
  }
}

struct Casts {
  void (*load)(const std::byte*, std::span<float>);
  void (*store)(std::byte*, std::span<const float>);
};

template <class Codec>
constexpr Casts kWholeBytes = {load_whole_bytes<Codec>, store_whole_bytes<Codec>};

template <class Codec>
constexpr Casts kNibbles = {load_nibbles<Codec>, store_nibbles<Codec>};

Casts casts_of(DType type) {
  switch (type) {
    case DType::f32:
      return kWholeBytes<codecs::F32>;
    case DType::f16:
      return kWholeBytes<codecs::F16>;
    case DType::bf16:
      return kWholeBytes<codecs::BF16>;
    case DType::e4m3:
      return kWholeBytes<codecs::E4M3>;
    case DType::i8:
      return kWholeBytes<codecs::I8>;
    case DType::i4:
      return kNibbles<codecs::I4>;
    case DType::u8:
      return kWholeBytes<codecs::U8>;
    case DType::i32:
      return kWholeBytes<codecs::WideInteger<std::int32_t>>;
    case DType::i64:
      return kWholeBytes<codecs::WideInteger<std::int64_t>>;
    case DType::e5m2:
      return kWholeBytes<codecs::E5M2>;
    case DType::e2m1:
      return kNibbles<codecs::E2M1>;
    case DType::e8m0:
      return kWholeBytes<codecs::E8M0>;
  }
  __builtin_unreachable();
}

}  // namespace

void load_numbers(const std::byte* array, DType type, std::span<float> values) {
  casts_of(type).load(array, values);
}

void store_numbers(std::byte* array, DType type, std::span<const float> values) {
  casts_of(type).store(array, values);
}

float load_number(const std::byte* array, DType type, std::int64_t index) {
  if (bit_width(type) == 4) {
    std::array<float, 2> pair = {};
    load_numbers(array + (index >> 1), type, pair);
    return pair[index & 1];
  }
  float value = 0;
  load_numbers(array + index * (bit_width(type) / 8), type, {&value, 1});
  return value;
}

void store_number(std::byte* array, DType type, std::int64_t index, float value) {
  if (bit_width(type) == 4) {
    std::byte code = {};
    store_numbers(&code, type, {&value, 1});
    const int shift = 4 * static_cast<int>(index & 1);
    std::byte& pair = array[index >> 1];
    pair = (pair & (std::byte{0xF0} >> shift)) | (code << shift);
    return;
  }
  store_numbers(array + index * (bit_width(type) / 8), type, {&value, 1});
}

float round_to(DType type, float value) {
  std::array<std::byte, sizeof(std::int64_t)> element = {};
  store_number(element.data(), type, 0, value);
  return load_number(element.data(), type, 0);
}

}  // namespace narrowgauge
