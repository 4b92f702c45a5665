#pragma once

#include "memory.cuh"
#include "read_params.h"
#include "threads.cuh"

namespace narrowgauge::device {

/// Reads memory and does nothing with it. Like a product's weights, the reading starts while the
/// previous kernel still runs.
template <class Config>
struct Read {
  using Params = ReadParams;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kLoads = Params::kLoadsPerBlock / kThreads;

  /// Not a constant load, which the assembler would be free to move after the wait.
  static __device__ Words load_in_order(const Words* address) {
    Words words;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
    return words;
  }

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const Words* const memory = static_cast<const Words*>(params.memory);
    const i64 first = i64{blockIdx.x} * Params::kLoadsPerBlock + threadIdx.x;

    Words loaded[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      loaded[load] = load_in_order(memory + min(first + load * kThreads, params.loads - 1));
    }
    wait_for_previous_kernel();

    // The assembler drops a load on which nothing depends, so a harmless store does.
    constexpr u32 kUnlikely = 0x9E3779B9;
    u32 folded = 0;
#pragma unroll
    for (const Words& words : loaded) {
      folded ^= words[0] ^ words[1] ^ words[2] ^ words[3];
    }
    if (folded == kUnlikely) {
      *params.zero = 0;
    }
  }
};

}  // namespace narrowgauge::device
