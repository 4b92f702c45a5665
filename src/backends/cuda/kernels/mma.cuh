#pragma once

#include "memory.cuh"
#include "threads.cuh"

// The warp-wide tensor-core product: sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]ᵀ.
//
// With g = lane / 4 and t = lane % 4, a lane holds
//   a: word t of row g, word t of row g + 8, word t + 4 of row g, word t + 4 of row g + 8
//   b: words t and t + 4 of row g
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
namespace narrowgauge::device {

/// What products of `T` are summed in.
template <class T>
using Accumulator = Select<kSame<T, i8>, i32, f32>;

#define NARROWGAUGE_MMA(shape_and_types, constraint)                                       \
  asm("mma.sync.aligned." shape_and_types                                                  \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
__device__ inline void mma(Accumulator<T>* sums, const Words& a, u32 b0, u32 b1) {
  if constexpr (kSame<T, f16>) {
    NARROWGAUGE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (kSame<T, bf16>) {
    NARROWGAUGE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kSame<T, i8>) {
    NARROWGAUGE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else {
    // Widened to f16, the products are exact, the sum is true fp32, and sm_80 can do it.
    static_assert(kSame<T, e4m3>);
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      const auto widen = [shift](u32 codes) { return widen_e4m3_pair(codes >> shift); };
      const Words wide = {widen(a[0]), widen(a[1]), widen(a[2]), widen(a[3])};
      mma<f16>(sums, wide, widen(b0), widen(b1));
    }
  }
}

#undef NARROWGAUGE_MMA

/// A thread holds two of every eight tokens. This is the `own`-th of them.
__device__ inline int own_token(int own) {
  return own / 2 * 8 + own % 2 + lane_index() % 4 * 2;
}

/// That token's sums, in rows g and g + 8.
template <class T, int kCount>
__device__ inline Vector<T, 2> own_sums(const T (&sums)[kCount], int own) {
  const int first = own / 2 * 4 + own % 2;
  return {sums[first], sums[first + 2]};
}

}  // namespace narrowgauge::device
