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

float decode_nibble(std::byte pair, int position) {
  const int nibble = (std::to_integer<int>(pair) >> (4 * position)) & 0xF;
  return static_cast<float>((nibble ^ 8) - 8);
}

std::byte encode_nibble(float value, int position) {
  return static_cast<std::byte>((codecs::I4::encode(value) & 0xF) << (4 * position));
}

void load_nibbles(const std::byte* array, std::span<float> values) {
  const std::size_t pairs = values.size() / 2;
  for (std::size_t i = 0; i < pairs; ++i) {
    const std::byte pair = array[i];
    values[2 * i] = decode_nibble(pair, 0);
    values[2 * i + 1] = decode_nibble(pair, 1);
  }
  if (values.size() % 2 == 1) {
    values.back() = decode_nibble(array[pairs], 0);
  }
}

void store_nibbles(std::byte* array, std::span<const float> values) {
  const std::size_t pairs = values.size() / 2;
  for (std::size_t i = 0; i < pairs; ++i) {
    array[i] = encode_nibble(values[2 * i], 0) | encode_nibble(values[2 * i + 1], 1);
  }
  if (values.size() % 2 == 1) {
    array[pairs] = encode_nibble(values.back(), 0);
  }
}

struct Casts {
  void (*load)(const std::byte*, std::span<float>);
  void (*store)(std::byte*, std::span<const float>);
};

template <class Codec>
constexpr Casts kWholeBytes = {load_whole_bytes<Codec>, store_whole_bytes<Codec>};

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
      return {load_nibbles, store_nibbles};
    case DType::u8:
      return kWholeBytes<codecs::U8>;
    case DType::i32:
      return kWholeBytes<codecs::WideInteger<std::int32_t>>;
    case DType::i64:
      return kWholeBytes<codecs::WideInteger<std::int64_t>>;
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
  if (type == DType::i4) {
    return decode_nibble(array[index >> 1], static_cast<int>(index & 1));
  }
  float value = 0;
  load_numbers(array + index * (bit_width(type) / 8), type, {&value, 1});
  return value;
}

void store_number(std::byte* array, DType type, std::int64_t index, float value) {
  if (type == DType::i4) {
    const int position = static_cast<int>(index & 1);
    std::byte& pair = array[index >> 1];
    pair = (pair & (std::byte{0xF0} >> (4 * position))) | encode_nibble(value, position);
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
