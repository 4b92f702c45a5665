#pragma once

#include "cache_move_params.h"
#include "numbers.cuh"
#include "threads.cuh"

namespace narrowgauge::device {

template <class Config>
struct MoveSlots {
  using Params = CacheMoveParams;
  using Wide = Vector<u32, 4>;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 4;

  static __device__ u8* address(const Params::Strip& strip, Params::Slot slot) {
    return strip.data + slot.page * strip.page_bytes + slot.index * strip.slot_bytes;
  }

  template <class Unit>
  static __device__ void copy(const u8* source, u8* destination, i64 bytes) {
    for (i64 index = threadIdx.x; index < bytes / i64{sizeof(Unit)}; index += kThreads) {
      reinterpret_cast<Unit*>(destination)[index] = reinterpret_cast<const Unit*>(source)[index];
    }
  }

  static __device__ void run(const Params& params) {
    allow_next_kernel();
    wait_for_previous_kernel();
    const Params::Strip strip = params.strips[blockIdx.x];
    const u64 offsets = reinterpret_cast<u64>(strip.data) | strip.page_bytes | strip.slot_bytes;

    for (int index = 0; index < params.move_count; ++index) {
      const Params::Move move = params.moves[index];
      const u8* const source = address(strip, move.source);
      u8* const destination = address(strip, move.destination);
      if (offsets % sizeof(Wide) == 0) {
        copy<Wide>(source, destination, move.slots * strip.slot_bytes);
      } else {
        copy<u8>(source, destination, move.slots * strip.slot_bytes);
      }
      __syncthreads();
    }
  }
};

}  // namespace narrowgauge::device
