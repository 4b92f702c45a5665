#pragma once

#include "memory.cuh"
#include "tensor_map.h"
#include "threads.cuh"

// Barriers that pace copies into shared memory, and Hopper's bulk copies.
namespace narrowgauge::device {

/// A barrier across the first `kThreads` threads of the block.
template <int kThreads>
__device__ inline void synchronize_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

/// A barrier across one warp group. They use barriers 4 and up.
__device__ inline void synchronize_group(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(4 + group), "n"(kGroupWarps * kWarpSize) : "memory");
}

/// Two warp groups that take turns, starting with group 0. They use barriers 2 and 3.
class Turns {
 public:
  __device__ explicit Turns(int group) : group_(group) {
    if (group == 1) {
      pass();
    }
  }

  __device__ void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(2 + group_), "n"(kThreads) : "memory");
  }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(3 - group_), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kThreads = 2 * kGroupWarps * kWarpSize;

  int group_;
};

struct NoTurns {
  __device__ explicit NoTurns(int /*group*/) {}
  __device__ void take() const {}
  __device__ void pass() const {}
};

template <int kRegisters>
__device__ inline void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// A barrier in shared memory. A phase ends when its arrivals and its expected bytes are all in.
struct Barrier {
  static constexpr int kBytes = 8;

  u32 address;

  __device__ void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  /// At the barrier that another block of the cluster has in this place.
  __device__ void arrive_in_block(int rank) const {
    asm volatile(
        "{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [other]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// Arrives, and holds the phase open until this thread's `cp.async` copies so far have landed.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    arrive();
  }

  __device__ void wait(u32 parity) const {
#if __CUDA_ARCH__ >= 900
#define NARROWGAUGE_POLL "try_wait"  // which may sleep
#else
#define NARROWGAUGE_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." NARROWGAUGE_POLL
                 ".parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
#undef NARROWGAUGE_POLL
  }
};

/// By a whole warp; true in one lane. The assembler then knows that lane to be alone, and does not
/// wrap each of its bulk copies in a loop over the lanes.
__device__ inline bool elect_one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected)
               : "n"(kWholeWarp));
  return elected != 0;
}

__device__ inline void copy_bulk(u32 destination, const void* source, u32 bytes, Barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(done.address)
      : "memory");
}

/// The address and the size are multiples of 16.
__device__ inline void prefetch_bulk_to_l2(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

struct BoxCorner {
  int row;
  int column_byte;
};

__device__ inline void copy_box(u32 destination, const TensorMap& map, BoxCorner corner,
                                Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(destination),
      "l"(&map), "r"(corner.column_byte), "r"(corner.row), "r"(done.address)
      : "memory");
}

/// To the same place in each of the cluster's `kBlocks` blocks, counting at each one's barrier.
template <int kBlocks>
__device__ inline void copy_box_to_cluster(u32 destination, const TensorMap& map, BoxCorner corner,
                                           Barrier done) {
  if constexpr (kBlocks == 1) {
    copy_box(destination, map, corner, done);
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
        "l"(&map), "r"(corner.column_byte), "r"(corner.row), "r"(done.address),
        "h"(u16{(1 << kBlocks) - 1})
        : "memory");
  }
}

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// One thread's position in a ring of `kStages` buffers, which producers fill and consumer warps
/// drain. It visits every `kStride`-th. If a cluster of `kBlocks` fill each other's rings, a buffer
/// is free once all of them have drained it.
template <int kStages, int kStride, int kBlocks = 1>
class Ring {
  static_assert(kStages % kStride == 0);

 public:
  __device__ Ring(u32 barriers, int first_stage) : barriers_(barriers), stage_(first_stage) {}

  /// By the whole block, before any other use.
  __device__ void initialize(int producers, int consumer_warps) const {
    if (threadIdx.x < kStages) {
      filled(threadIdx.x).initialize(producers);
      drained(threadIdx.x).initialize(consumer_warps * kBlocks);
#if __CUDA_ARCH__ >= 900
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  __device__ int index() const {
    return stage_;
  }

  /// The position in a ring of twice the length.
  __device__ int long_index() const {
    return stage_ + parity_ * kStages;
  }

  __device__ void advance() {
    previous_ = stage_;
    stage_ += kStride;
    if (stage_ >= kStages) {
      stage_ -= kStages;
      parity_ ^= 1;
    }
  }

  /// For a producer: returns the barrier for its copies.
  __device__ Barrier wait_until_free() const {
    drained(stage_).wait(parity_ ^ 1);
    return filled(stage_);
  }

  __device__ void wait_until_filled() const {
    filled(stage_).wait(parity_);
  }

  /// For a whole consumer warp, once its products on the stage have ended.
  __device__ void release() const {
    release(stage_);
  }
  __device__ void release_previous() const {
    release(previous_);
  }

 private:
  __device__ Barrier filled(int stage) const {
    return {barriers_ + stage * Barrier::kBytes};
  }
  __device__ Barrier drained(int stage) const {
    return filled(kStages + stage);
  }

  __device__ void release(int stage) const {
    if constexpr (kBlocks > 1) {
      if (lane_index() < kBlocks) {
        drained(stage).arrive_in_block(lane_index());
      }
    } else if (lane_index() == 0) {
      drained(stage).arrive();
    }
  }

  u32 barriers_;
  int stage_;
  int previous_ = 0;
  u32 parity_ = 0;
};

}  // namespace narrowgauge::device
