#pragma once

#include <type_traits>

#include "backends/cpu/simd/dot.h"

// The register tile that matmul and attention share: a few rows by one strip.
HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

HWY_INLINE Floats multiply_add(Floats left, Floats right, Floats sum) {
  return hn::MulAdd(left, right, sum);
}

#ifdef NARROWGAUGE_VNNI

/// How many elements an integer operand has in each 32-bit word.
inline constexpr int kElementsPerWord = 4;

/// Words of four int8 on the left, and of four uint8 on the right.
HWY_INLINE Ints multiply_add(Ints left, Ints right, Ints sum) {
  return add_dot_bytes(sum, right, left);
}

#else

/// How many elements an integer operand has in each 32-bit word.
inline constexpr int kElementsPerWord = 2;

/// Words of two int16. The product of bytes would saturate on full-range codes.
HWY_INLINE Ints multiply_add(Ints left, Ints right, Ints sum) {
  return add_dot_shorts(sum, left, right);
}

#endif

/// The sums take three quarters of the registers.
inline constexpr int kTileRows = HWY_TARGET == HWY_AVX3 ? 12 : 6;

template <class Word, int kRows>
class Tile {
 public:
  /// Braces alone would leave NEON's vectors undefined.
  HWY_INLINE Tile() {
    NARROWGAUGE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums_[row] = splat_strip(Word{0});
    }
  }

  /// Adds the outer product of a column, whose words are `row_stride` apart, and a strip.
  HWY_INLINE void add(const Word* column, std::int64_t row_stride, const Strip<Word>& strip) {
    NARROWGAUGE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vector<Word> left = splat(column[row * row_stride]);
      sums_[row][0] = multiply_add(left, strip[0], sums_[row][0]);
      sums_[row][1] = multiply_add(left, strip[1], sums_[row][1]);
    }
  }

  /// Between unrolled steps, keeps the sums in registers; the compiler would otherwise spill some.
  HWY_INLINE void settle() {
    NARROWGAUGE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      sums_[row] = {in_order(sums_[row][0]), in_order(sums_[row][1])};
    }
  }

  [[nodiscard]] HWY_INLINE const Strip<Word>& operator[](int row) const { return sums_[row]; }

 private:
  std::array<Strip<Word>, kRows> sums_;
};

template <class Word>
HWY_INLINE void add_to(Word* sums, const Strip<Word>& strip) {
  store_strip({load(sums) + strip[0], load(sums + kLanes) + strip[1]}, sums);
}

HWY_INLINE Strip<float> multiply_add(const Strip<float>& left, const Strip<float>& right,
                                     const Strip<float>& sums) {
  return {hn::MulAdd(left[0], right[0], sums[0]), hn::MulAdd(left[1], right[1], sums[1])};
}

template <class Lanes>
HWY_INLINE std::array<Lanes, 2> times(const std::array<Lanes, 2>& left,
                                      const std::array<Lanes, 2>& right) {
  return {left[0] * right[0], left[1] * right[1]};
}

template <class Lanes>
HWY_INLINE std::array<Lanes, 2> minus(const std::array<Lanes, 2>& left,
                                      const std::array<Lanes, 2>& right) {
  return {left[0] - right[0], left[1] - right[1]};
}

/// sums = sums x factors + strip
HWY_INLINE void scale_and_add(float* sums, const Strip<float>& factors, const Strip<float>& strip) {
  store_strip(multiply_add(load_strip(sums), factors, strip), sums);
}

/// Calls `body` with `count`, from 1 to `kMax`, as a compile-time constant.
template <int kMax, class Body>
HWY_INLINE void with_constant(std::int64_t count, const Body& body) {
  if (count == kMax) {
    body(std::integral_constant<int, kMax>());
  } else if constexpr (kMax > 1) {
    with_constant<kMax - 1>(count, body);
  }
}

/// `[rows, steps]` times `[steps, one strip]`. Strides count words.
template <class Word>
struct StripProduct {
  std::int64_t rows = 0;
  std::int64_t steps = 0;
  const Word* left = nullptr;
  std::int64_t left_row_stride = 0;
  std::int64_t left_step_stride = 1;
  const Word* right = nullptr;
  std::int64_t right_step_stride = kStripLanes;
};

template <int kMaxRows, class Word, class Take, class EachStep>
HWY_INLINE void multiply_tile(const StripProduct<Word>& product, std::int64_t first_row,
                              const Take& take, const EachStep& each_step) {
  if constexpr (kMaxRows > 1) {
    if (product.rows - first_row < kMaxRows) {
      multiply_tile<kMaxRows - 1>(product, first_row, take, each_step);
      return;
    }
  }
  Tile<Word, kMaxRows> tile;
  const Word* left = product.left + first_row * product.left_row_stride;
  for (std::int64_t step = 0; step < product.steps; ++step) {
    each_step();
    tile.add(left + step * product.left_step_stride, product.left_row_stride,
             load_strip(product.right + step * product.right_step_stride));
  }
  NARROWGAUGE_UNROLL
  for (int row = 0; row < kMaxRows; ++row) {
    take(first_row + row, tile[row]);
  }
}

/// Calls `take(row, strip of sums)` for each row, and `each_step()` in the innermost loop. It is
/// inlined so that strides become constants.
template <class Word, class Take, class EachStep>
HWY_INLINE void multiply(const StripProduct<Word>& product, const Take& take,
                         const EachStep& each_step) {
  for (std::int64_t row = 0; row < product.rows; row += kTileRows) {
    multiply_tile<kTileRows>(product, row, take, each_step);
  }
}

template <class Word, class Take>
HWY_INLINE void multiply(const StripProduct<Word>& product, const Take& take) {
  multiply(product, take, [] {});
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
