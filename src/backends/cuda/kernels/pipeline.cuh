#pragma once

#include "matmul_params.h"
#include "memory.cuh"
#include "threads.cuh"

// Hopper's bulk copies into shared memory, and the barriers that pace them.
namespace narrowgauge::device {

__device__ inline u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/// A barrier across all threads of `kBlocks` clustered blocks.
template <int kBlocks>
__device__ inline void synchronize_cluster() {
  if constexpr (kBlocks == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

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

  /// Arrives at the same barrier of another block in the cluster.
  __device__ void arrive_in_block(u32 rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  __device__ void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

/// Copies contiguous bytes to the same place in each of `kBlocks` clustered blocks.
template <int kBlocks>
__device__ inline void copy_bulk(u32 destination, const void* source, u32 bytes, Barrier done) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(destination),
        "l"(source), "r"(bytes), "r"(done.address)
        : "memory");
  } else {
    constexpr u16 kEveryBlock = (1 << kBlocks) - 1;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
        "l"(source), "r"(bytes), "r"(done.address), "h"(kEveryBlock)
        : "memory");
  }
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

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// One thread's position in a ring of `kStages` buffers, which producers fill and consumer warps
/// drain. In a cluster, a buffer is free once every block has drained its own.
template <int kStages, int kClusterBlocks>
class Ring {
 public:
  static constexpr int kBarrierBytes = 2 * kStages * Barrier::kBytes;

  __device__ explicit Ring(u32 barriers) : barriers_(barriers) {}

  /// By the whole cluster, before any other use.
  __device__ void initialize(int producers, int consumer_warps) const {
    if (threadIdx.x < kStages) {
      filled(threadIdx.x).initialize(producers);
      drained(threadIdx.x).initialize(consumer_warps * kClusterBlocks);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    synchronize_cluster<kClusterBlocks>();
  }

  __device__ int stage() const { return stage_; }

  __device__ void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  /// For a producer: waits until the stage is free, and returns the barrier for its copies.
  __device__ Barrier begin_filling(u32 bytes) const {
    drained(stage_).wait(parity_ ^ 1);
    filled(stage_).arrive_expecting(bytes);
    return filled(stage_);
  }

  __device__ void wait_until_filled() const { filled(stage_).wait(parity_); }

  /// For a whole consumer warp, once its products on `stage` have ended.
  __device__ void release(int stage) const {
    if constexpr (kClusterBlocks == 1) {
      if (lane_index() == 0) {
        drained(stage).arrive();
      }
    } else if (lane_index() < kClusterBlocks) {
      drained(stage).arrive_in_block(lane_index());
    }
  }

  __device__ void release_previous() const { release(stage_ == 0 ? kStages - 1 : stage_ - 1); }

 private:
  __device__ Barrier filled(int stage) const { return {barriers_ + stage * Barrier::kBytes}; }
  __device__ Barrier drained(int stage) const { return filled(kStages + stage); }

  u32 barriers_;
  int stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace narrowgauge::device
