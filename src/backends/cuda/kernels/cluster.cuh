#pragma once

#include "memory.cuh"

// Hopper's clusters: neighbouring thread blocks that run together and can read each other's shared
// memory. A launch without clusters has clusters of one.
namespace narrowgauge::device {

__device__ inline int cluster_size() {
  int size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

__device__ inline int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

/// A barrier across the threads of the cluster that have not exited.
__device__ inline void synchronize_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// The same, without waiting for this thread's writes to become visible.
__device__ inline void outlast_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// What the block of another rank holds at the same place in its shared memory.
template <class T>
__device__ inline const T& in_block(int rank, const T& own) {
  const T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
  return *other;
}

}  // namespace narrowgauge::device
