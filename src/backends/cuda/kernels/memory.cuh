#pragma once

#include "numbers.cuh"

namespace narrowgauge::device {

/// The 16 bytes that one thread can move in one instruction.
using Words = Vector<u32, 4>;

__device__ inline u8* dynamic_shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// Loads data that is needed only once, leaving L1 to what is needed again. It is not marked as
/// constant (`.nc`), because the assembler moves such loads past the wait for the previous kernel.
__device__ inline Words load_streaming(const void* address) {
  Words words;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
  return words;
}

/// Leaves no copy in L1, so it suits a word that another launch may still change.
__device__ inline i32 load_uncached(const i32* address) {
  i32 word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(address) : "memory");
  return word;
}

#define NARROWGAUGE_IF(instruction) "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p " instruction "; }"

/// A predicated global load, or zero. Unlike an `if`, it never costs a branch.
template <class T>
__device__ inline T load_if(bool condition, const T* address) {
  Bits<T> bits = 0;
  const i32 flag = condition;
  if constexpr (sizeof(T) == 2) {
    asm volatile(NARROWGAUGE_IF("ld.global.b16 %0, [%1]") : "+h"(bits) : "l"(address), "r"(flag));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(NARROWGAUGE_IF("ld.global.b32 %0, [%1]") : "+r"(bits) : "l"(address), "r"(flag));
  } else {
    asm volatile(NARROWGAUGE_IF("ld.global.b64 %0, [%1]") : "+l"(bits) : "l"(address), "r"(flag));
  }
  return bit_cast<T>(bits);
}

template <class T>
__device__ inline void store_if(bool condition, T* address, T value) {
  const auto bits = bit_cast<Bits<T>>(value);
  const i32 flag = condition;
  if constexpr (sizeof(T) == 2) {
    asm volatile(NARROWGAUGE_IF("st.global.b16 [%1], %0")::"h"(bits), "l"(address), "r"(flag));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile(NARROWGAUGE_IF("st.global.b32 [%1], %0")::"r"(bits), "l"(address), "r"(flag));
  } else {
    asm volatile(NARROWGAUGE_IF("st.global.b64 [%1], %0")::"l"(bits), "l"(address), "r"(flag));
  }
}

#undef NARROWGAUGE_IF

template <class T>
__device__ inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<u64>(pointer) % alignof(T) == 0;
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Loads four 8 x 16-byte matrices from shared memory as tensor-core fragments. Lane 8m + r gives
/// the address of row r of matrix m; lane 4r + w receives word w of row r of each matrix.
__device__ inline Words load_matrices(u32 row_address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
  return words;
}

/// As `load_matrices`, with each 8 x 8 matrix of 16-bit elements transposed.
__device__ inline Words load_matrices_transposed(u32 row_address) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
  return words;
}

/// The first half of `load_matrices`.
__device__ inline Vector<u32, 2> load_two_matrices(u32 row_address) {
  Vector<u32, 2> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(row_address)
               : "memory");
  return words;
}

__device__ inline Vector<u32, 2> load_two_matrices_transposed(u32 row_address) {
  Vector<u32, 2> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(row_address)
               : "memory");
  return words;
}

}  // namespace narrowgauge::device
