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

/// Loads constant data that is needed only once, leaving L1 to what is needed again.
__device__ inline Words load_streaming(const void* address) {
  Words words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
  return words;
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

}  // namespace narrowgauge::device
