#pragma once

#include "memory.cuh"
#include "pairs.cuh"

// Neighbouring elements of any type, as they lie in memory, and arrays of them at any alignment.
namespace narrowgauge::device {

template <int kCount>
using Floats = Vector<float, kCount>;

/// The number whose bits are the low ones of `bits`.
template <class T>
__device__ inline float decode(u32 bits) {
  if constexpr (kSame<T, f32>) {
    return __uint_as_float(bits);
  } else if constexpr (kSame<T, i4>) {
    return static_cast<i32>(bits << 28) >> 28;
  } else if constexpr (kSame<T, e2m1>) {
    return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126F;
  } else if constexpr (kSame<T, e5m2>) {
    return decode<f16>(bits << 8);
  } else if constexpr (sizeof(T) == 2) {
    return to_float(T{static_cast<u16>(bits)});
  } else {
#if __CUDA_ARCH__ < 890
    if (kSame<T, e4m3> && (bits & 0x7F) == 0x7F) {
      return __uint_as_float(0x7FFFFFFF);
    }
#endif
    return to_float(bit_cast<T>(static_cast<u8>(bits)));
  }
}

/// Two numbers of at most 16 bits, side by side. Codes saturate, and those without NaN take it to
/// 0.
template <class T>
__device__ inline u32 encode_pair(float low, float high) {
  if constexpr (kBitsOf<T> == 16) {
    return pack_pair<T>(low, high);
  } else if constexpr (kSame<T, i8>) {
    return static_cast<u8>(from_float<i8>(low)) | static_cast<u8>(from_float<i8>(high)) << 8;
  } else if constexpr (kSame<T, i4>) {
    const auto nibble = [](float value) { return max(-8, min(__float2int_rn(value), 7)) & 15; };
    return nibble(low) | nibble(high) << 4;
  } else if constexpr (kSame<T, e2m1>) {
    return round_to_e2m1(low) | round_to_e2m1(high) << 4;
  } else {
    return pack_fp8_pair<T>(low, high);
  }
}

/// The size of an array that is aligned and ends with a whole `Packed`, which spares all the code
/// for its edges.
struct RegularSize {
  int size;
};

/// Held in whole words, so that nothing needs a load's result before the elements are used.
template <class T, int kCount>
struct Packed {
  static constexpr int kBits = kBitsOf<T>;
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kBytes = kCount * kBits / 8;
  static constexpr int kWords = ceil_div(kBytes, 4);
  /// What moves in one instruction, or in a few of 16 bytes.
  using Whole = Select<kBytes == 2, u16, Vector<u32, kWords>>;
  /// What moves where alignment is unknown: an element, or a byte with two.
  using Piece = Select<kBits == 32, u32, Select<kBits == 16, u16, u8>>;
  static constexpr int kPieces = kBytes / sizeof(Piece);

  Vector<u32, kWords> words;

  /// Rounds `value_at(i)` for each element.
  template <class ValueAt>
  static __device__ Packed of(ValueAt value_at) {
    Packed packed = {};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (kSame<T, f32>) {
        packed.words[i] = __float_as_uint(value_at(i));
        packed.words[i + 1] = __float_as_uint(value_at(i + 1));
      } else {
        packed.words[i / kPerWord] |= encode_pair<T>(value_at(i), value_at(i + 1)) << shift_of(i);
      }
    }
    return packed;
  }

  /// Takes the bits of each piece from `piece_at(i)`.
  template <class PieceAt>
  static __device__ Packed of_pieces(PieceAt piece_at) {
    Packed packed = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int byte = i * sizeof(Piece);
      packed.words[byte / 4] |= static_cast<u32>(piece_at(i)) << (byte % 4 * 8);
    }
    return packed;
  }

  __device__ float operator[](int i) const {
    if constexpr (kBits == 16) {
      return pair_element<T>(words[i / 2], i % 2);
    } else {
      return decode<T>(words[i / kPerWord] >> shift_of(i));
    }
  }

  __device__ Piece piece(int i) const {
    const int byte = i * sizeof(Piece);
    return words[byte / 4] >> (byte % 4 * 8);
  }

  /// The same, as the elements from `first` on of an array that has zeros from `size` on.
  __device__ Packed clipped(int first, int size) const {
    const int count = size - first;
    Packed packed = *this;
    if (count < kCount) {
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const int kept_bits = max(max(count, 0) * kBits - 32 * word, 0);
        packed.words[word] &= __funnelshift_lc(~0U, 0, kept_bits);
      }
    }
    return packed;
  }

  __device__ Packed clipped(int first, RegularSize regular) const {
    return first < regular.size ? Packed(*this) : Packed{};
  }

  /// Elements `[first, first + kCount)` of an array, and zeros from `size` on. `first` is a
  /// multiple of `kCount`.
  template <class Index>
  static __device__ Packed load(const void* array, Index first, Index size) {
    const Piece* pieces = static_cast<const Piece*>(array) + pieces_in(first);
    if (first + kCount <= size && is_aligned<Whole>(array)) {
      return load_whole(pieces);
    }
    const Index count = pieces_in(size) - pieces_in(first);
    return of_pieces([&](int i) { return i < count ? pieces[i] : 0; });
  }

  static __device__ Packed load(const void* array, int first, RegularSize regular) {
    const Piece* pieces = static_cast<const Piece*>(array) + pieces_in(first);
    return first < regular.size ? load_whole(pieces) : Packed{};
  }

  template <class Index>
  __device__ void store(void* array, Index first, Index size) const {
    Piece* pieces = static_cast<Piece*>(array) + pieces_in(first);
    if (first + kCount <= size && is_aligned<Whole>(array)) {
      store_whole(pieces);
      return;
    }
    const Index count = pieces_in(size) - pieces_in(first);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (i < count) {
        pieces[i] = piece(i);
      }
    }
  }

  __device__ void store(void* array, int first, RegularSize regular) const {
    if (first < regular.size) {
      store_whole(static_cast<Piece*>(array) + pieces_in(first));
    }
  }

 private:
  static __device__ Packed load_whole(const Piece* pieces) {
    return {{*reinterpret_cast<const Whole*>(pieces)}};
  }

  __device__ void store_whole(Piece* pieces) const {
    if constexpr (kBytes == 2) {
      *reinterpret_cast<Whole*>(pieces) = words[0];
    } else {
      *reinterpret_cast<Whole*>(pieces) = words;
    }
  }

  static __device__ int shift_of(int i) {
    return i % kPerWord * kBits;
  }

  template <class Index>
  static __device__ Index pieces_in(Index elements) {
    return kBits == 4 ? (elements + 1) >> 1 : elements;
  }
};

template <int kCount, class T>
__device__ inline Floats<kCount> unpack(const Packed<T, kCount>& packed) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = packed[i];
  }
  return values;
}

}  // namespace narrowgauge::device
