#pragma once

#include "pipeline.cuh"

namespace narrowgauge::device {

/// Hopper's clusters: neighbouring thread blocks that run together and can read each other's shared
/// memory. A launch without clusters has clusters of one.
struct Cluster {
  static __device__ int size() {
    int size;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    return size;
  }

  static __device__ int rank() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
  }

  static __device__ int index() {
    int index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
  }

  /// A barrier across the threads that have not exited.
  static __device__ void synchronize() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  /// Keeps this block's shared memory alive until the others have got this far.
  static __device__ void outlast() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  /// What the block of another rank holds at the same place in its shared memory.
  template <class T>
  static __device__ const T& in_block(int rank, const T& own) {
    const T* other;
    asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
    return *other;
  }
};

/// A cluster of one, for cards that have no others. Its first `kThreads` threads take part.
template <int kThreads>
struct LoneBlock {
  static __device__ int size() { return 1; }
  static __device__ int rank() { return 0; }
  static __device__ int index() { return blockIdx.x; }
  static __device__ void synchronize() { synchronize_first<kThreads>(); }
  static __device__ void outlast() {}

  template <class T>
  static __device__ const T& in_block(int /*rank*/, const T& own) {
    return own;
  }
};

}  // namespace narrowgauge::device
