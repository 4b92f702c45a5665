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

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    const Words* const memory = static_cast<const Words*>(params.memory);
    const i64 first = i64{blockIdx.x} * Params::kLoadsPerBlock + threadIdx.x;

    Words loaded[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      loaded[load] = load_streaming(memory + min(first + load * kThreads, params.loads - 1));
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
